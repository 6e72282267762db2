"""Describes the declared fields, for `--help` and for the manual."""

import itertools
import textwrap

from ml_collections import ConfigDict

from train.settings.fields import FIELDS, TASKS, Field, fields_of


def help_text(config: ConfigDict | None) -> str:
    """Lists a config's fields with their values, or without one every field with its default."""
    fields = FIELDS if config is None else fields_of(config.get("task"))
    lines = []
    for section, members in itertools.groupby(fields.values(), lambda field: field.section):
        lines.append(f"\n{section}:")
        for field in members:
            value = field.default if config is None else config.get(field.name, field.default)
            shown = value.to_dict() if isinstance(value, ConfigDict) else value
            lines.append(f"  --config.{_name(field)}: {shown!r}")
            text = f"{_meaning(field)} Takes {field.range.description}.".replace("`", "")
            lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
    return "\n".join(lines)


def markdown_tables() -> str:
    """Returns a heading and a table for each section of fields."""
    lines = []
    for section, members in itertools.groupby(FIELDS.values(), lambda field: field.section):
        lines += [f"## {section}", "", "| Field | Tasks | Takes | Meaning |", "|---|---|---|---|"]
        for field in members:
            tasks = "All" if field.tasks == TASKS else ", ".join(field.tasks)
            takes = field.range.description
            lines.append(
                f"| `{_name(field)}` | {tasks} | {takes[0].upper()}{takes[1:]} | {_meaning(field)} |"
            )
        lines.append("")
    return "\n".join(lines)


def _name(field: Field) -> str:
    return f"{field.name}.NAME" if field.default == {} else field.name


def _meaning(field: Field) -> str:
    needs = "Only with `{}={}`.".format(*field.needs) if field.needs else ""
    return " ".join(filter(None, [field.meaning, needs, field.change.value]))
