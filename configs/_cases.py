"""Defaults that depend on other fields, so that one flag brings the settings that go with it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference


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
        self._group = config[name].to_dict() if isinstance(config[name], ConfigDict) else None

    def holds(self, read: Callable[[], Any]) -> bool:
        if any(field.is_set and field.get() not in self._allowed for field in self._fields):
            return False
        # A group may also have been replaced, or have gained a field.
        return self._group is None or ConfigDict(read()).to_dict() == self._group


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
        return condition.holds(lambda: config[name])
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
