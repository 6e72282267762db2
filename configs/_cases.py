"""Defaults that depend on other fields, so that one flag brings the settings that go with it."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from ml_collections import ConfigDict, FieldReference

# On while a user's file is read for a run of edition 1, as it may work from a default: `num_steps //= 2`.
FIRST_EDITION_ONLY = ContextVar("first_edition_only", default=False)


def second_edition_when(config: ConfigDict, conditions: Mapping[str, Any]) -> None:
    config.edition = 1
    if not FIRST_EDITION_ONLY.get():
        when(config, conditions, {"edition": 2})


def when(config: ConfigDict, conditions: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Gives fields these `defaults`, by their dotted names, for as long as all `conditions` hold.

    A condition is a field's name with its value, a test of its value, or `Untouched`. Of several cases that
    hold, the last wins. A value that is set afterwards stays, whatever the conditions.
    """
    for name, value in defaults.items():
        next(_fields(config, name)).cases.insert(0, (config, conditions, value))


class Untouched:
    """Holds until a flag or a program sets the field to anything but `allowed`, or sets any of the group."""

    def __init__(self, config: ConfigDict, name: str, *allowed: Any) -> None:
        self._fields, self._allowed = list(_fields(config, name)), allowed
        self._groups = list(_groups(config, name))

    def holds(self) -> bool:
        """It reads no value that it need not, as one may follow a field that follows this."""
        if any(x.is_set and not (self._allowed and x.get() in self._allowed) for x in self._fields):
            return False
        # A group may also have been replaced, or have gained a field.
        return all(outer[name] is group and list(group) == keys for outer, name, group, keys in self._groups)


class _Field(FieldReference):
    def __init__(self, plain: FieldReference) -> None:
        super().__init__(plain.get(), plain.get_type())
        self.is_set, self.cases = False, list[tuple[ConfigDict, Mapping[str, Any], Any]]()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # FieldReference would restore only its own attributes

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = True

    def get(self) -> Any:
        for config, conditions, value in () if self.is_set else self.cases:
            if all(_holds(config, name, condition) for name, condition in conditions.items()):
                return value
        return super().get()


def _holds(config: ConfigDict, name: str, condition: Any) -> bool:
    if not vars(config) or name not in config:  # a copy reads its fields while it is being made
        return False
    if isinstance(condition, Untouched):
        return condition.holds()
    return condition(config[name]) if callable(condition) else config[name] == condition


def _fields(config: ConfigDict, name: str) -> Iterator[_Field]:
    first, _, rest = name.partition(".")
    if isinstance(group := config[first], ConfigDict):
        for inner in [rest] if rest else group.keys():
            yield from _fields(group, inner)
        return
    if not isinstance(field := config.get_ref(first), _Field):
        del config[first]
        config[first] = field = _Field(field)
    yield field


def _groups(outer: ConfigDict, name: str) -> Iterator[tuple[ConfigDict, str, ConfigDict, list[str]]]:
    if isinstance(group := outer[name], ConfigDict):
        yield outer, name, group, list(group)
        for inner in group:
            yield from _groups(group, inner)
