"""Defaults that depend on other fields, so that one flag brings the settings that go with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

UNSET = ...  # the condition that neither a flag nor a program has set a field, or any field of a group


def when(config: ConfigDict, conditions: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Gives fields these `defaults` for as long as all `conditions` hold. Both are keyed by dotted names.

    A condition is a value, a test of the value, or UNSET. Of several cases that hold, the last wins. A value
    that is set afterwards stays, whatever the conditions. A field that is new is None where no case holds.
    """
    tests = [(field, wanted) for name, wanted in conditions.items() for field in _fields(config, name)]
    for name, value in defaults.items():
        group, _, last = name.rpartition(".")
        if group and last not in config[group]:
            config[group][last] = FieldReference(None, type(value))
        next(_fields(config, name)).cases.insert(0, (tests, value))


class _Field(FieldReference):
    def __init__(self, plain: FieldReference) -> None:
        super().__init__(plain.get(), plain.get_type())
        self.is_set, self.cases = False, list[tuple[list[tuple[_Field, Any]], Any]]()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # FieldReference would restore only its own attributes

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = True

    def get(self) -> Any:
        for tests, value in () if self.is_set else self.cases:
            if all(field.meets(condition) for field, condition in tests):
                return value
        return super().get()

    def meets(self, condition: Any) -> bool:
        if condition is UNSET:
            return not self.is_set
        return condition(self.get()) if callable(condition) else self.get() == condition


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
