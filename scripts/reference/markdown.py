"""Turns modules, functions, classes and command-line parsers into sections of Markdown."""

import argparse
import dataclasses
import enum
import functools
import inspect
import pkgutil
import re
import textwrap
import types
from collections.abc import Iterable, Sequence
from typing import Any

_LIST_SECTIONS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
_TEXT_SECTIONS = ("Returns", "Yields", "Example", "Examples")
_SECTION = re.compile(rf"^({'|'.join([*_LIST_SECTIONS, *_TEXT_SECTIONS])}):\n((?:(?: .*)?\n)+)", re.MULTILINE)
_DEFAULT_IN_HELP = re.compile(r" \(default: ([^)]*)\)")
_MEMBER_TYPES = (types.FunctionType, classmethod, staticmethod, property, functools.cached_property)
_SIGNATURE_WIDTH = 90


def docstring(value: Any) -> str:
    """Returns an object's docstring, with its Google-style sections as Markdown.

    Raises:
        ValueError: If it has no docstring.
    """
    text = inspect.getdoc(value)
    if not text:
        raise ValueError(f"{value!r} is in the reference, so it needs a docstring.")
    return _SECTION.sub(lambda match: _section(match[1], match[2]) + "\n\n", text + "\n").strip()


def _section(name: str, indented: str) -> str:
    body = textwrap.dedent(indented).strip("\n")
    if name in _LIST_SECTIONS:
        items = re.sub(r"^(\S[^:\n]*):", _list_item, body, flags=re.MULTILINE)
        return f"**{_LIST_SECTIONS[name]}**\n\n{items}"
    if not name.startswith("Example"):
        return f"**{name}:** {body}"
    code = body if "```" in body else f"```python\n{body}\n```"
    return f"**{name}**\n\n{code}"


def _list_item(match: re.Match[str]) -> str:
    names = ", ".join(f"`{name.strip(' `')}`" for name in match[1].split(","))
    return f"- {names}:"


def topic(heading: str, module: str) -> str:
    """Returns a module's docstring under a heading."""
    return f"## {heading}\n\n{docstring(pkgutil.resolve_name(module))}"


def entry(name: str, value: Any, members: Sequence[str] = (), *, level: int = 3, called: bool = True) -> str:
    """Returns the heading, the signature and the docstring of a function or a class.

    Args:
        name: The name as users write it.
        value: The function, class or property.
        members: The methods and properties of a class that get entries of their own.
        level: The depth of the heading.
        called: Whether users call it. If not, the signature is left out.
    """
    parts = [f"{'#' * level} `{name}`"]
    if (
        called
        and callable(value)
        and not (inspect.isclass(value) and issubclass(value, Exception | enum.Enum))
    ):
        parts.append(f"```python\n{_signature(name, value)}\n```")
    parts.append(docstring(value))
    if inspect.isclass(value) and "__init__" in vars(value) and value.__init__.__doc__:
        parts.append(docstring(value.__init__))
    for member in members:
        parts.append(
            entry(f"{value.__name__}.{member}", inspect.unwrap(getattr(value, member)), level=level + 1)
        )
    return "\n\n".join(parts)


def public_members(cls: type) -> list[str]:
    """Returns the names of a class's documented public methods and properties, with those of our bases."""
    names = []
    for base in cls.__mro__:
        if base.__module__.startswith(("input_pipeline", "train", "models")):
            names += [
                name for name, value in vars(base).items() if isinstance(inspect.unwrap(value), _MEMBER_TYPES)
            ]
    members = []
    for name in dict.fromkeys(names):
        text = " ".join((getattr(cls, name).__doc__ or "").split())
        is_public = not name.startswith("_") or name in ("__call__", "__getitem__")
        if is_public and text and "not part of the public interface" not in text:
            members.append(name)
    return members


def _signature(name: str, value: Any) -> str:
    """Returns a call with its defaults. Annotations are left out, as the docstrings say what is accepted."""
    is_plain_class = inspect.isclass(value) and "__init__" in vars(value)
    parameters = inspect.signature(value.__init__ if is_plain_class else value).parameters.values()
    factories = {}
    if dataclasses.is_dataclass(value):
        factories = {field.name: field.default_factory for field in dataclasses.fields(value)}
    written: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in written):
            written.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if callable(factory := factories.get(parameter.name)):
            text += f"={_default(factory())}"
        elif parameter.default is not parameter.empty:
            text += f"={_default(parameter.default)}"
        written.append(text)
    arguments = ", ".join(written)
    if len(name) + len(arguments) < _SIGNATURE_WIDTH:
        return f"{name}({arguments})"
    # A default such as (0.1, 2.0) must stay on one line, so lines break only between arguments.
    lines = [""]
    for text in written:
        if len(lines[-1]) + len(text) > _SIGNATURE_WIDTH:
            lines.append("")
        lines[-1] += f"{text}, "
    return "\n".join([f"{name}(", *(f"    {line.strip()}" for line in lines), ")"])


def _default(value: Any) -> str:
    if isinstance(value, slice) and value == slice(None):
        return "slice(None)"
    return getattr(value, "__name__", None) or repr(value).replace("'", '"')


def flags_table(rows: Iterable[tuple[str, Any, str | None]]) -> str:
    """Returns a table of flags, given each one's name, default and help text."""
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for flag, default, text in rows:
        if not text:
            raise ValueError(f"{flag} is in the reference, so it needs a help text.")
        shown = "" if default is None or default is False or default == [] else f"`{default}`"
        sentence = " ".join(text.split()).replace("|", r"\|").removesuffix(".")
        if described := _DEFAULT_IN_HELP.search(sentence):
            shown, sentence = shown or described[1], sentence.replace(described[0], "")
        lines.append(f"| `{flag}` | {shown} | {sentence[0].upper()}{sentence[1:]}. |")
    return "\n".join(lines)


def parser_flags(parser: argparse.ArgumentParser) -> list[tuple[str, Any, str | None]]:
    """Returns the name, the default and the help text of each of a parser's arguments."""
    rows = []
    for action in _actions(parser):
        if action.dest != "help":
            name = ", ".join(action.option_strings) or str(action.metavar or action.dest)
            rows.append((name, action.default, action.help and action.help % vars(action)))
    return rows


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Returns the parser of each subcommand, by its name."""
    (commands,) = (action.choices for action in _actions(parser) if isinstance(action.choices, dict))
    return commands


def _actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions  # noqa: SLF001 (argparse has no public way to list them.)
