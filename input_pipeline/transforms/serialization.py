"""A source's `Info` and a transform as JSON, so that a trained model can do without its data.

Workdirs keep these, so the names of our steps and of their arguments are part of a stored format.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from input_pipeline.schema import (
    KINDS,
    EncodedImageField,
    EncodedLabelMapField,
    Field,
    Info,
)
from input_pipeline.transforms.base import Step, Transform, chain

_PLAIN_FACTS = ("name", "num_classes", "origin", "generated")


def info_to_json(info: Info) -> dict[str, Any]:
    """All that it says of the examples, and nothing of where they lie."""
    return {
        name: _written(getattr(info, name))
        for name in (*_PLAIN_FACTS, "encoded", "pixel_range", "label_column")
    } | {
        "fields": {name: [_written(shape), str(dtype)] for name, (shape, dtype) in info.fields.items()},
        "label_names": {field: _written(list(names)) for field, names in info.label_names.items()},
        "roles": info.roles,
    }


def info_from_json(saved: Mapping[str, Any]) -> Info:
    fields = {name: Field(tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in saved["fields"].items()}
    encoded = {"image": EncodedImageField, "label_map": EncodedLabelMapField} if saved["encoded"] else {}
    for name, role in saved["roles"].items():
        if name in fields:
            fields[name] = fields[name].as_kind(encoded.get(role, KINDS[role]))
    return Info(
        **{name: saved[name] for name in (*_PLAIN_FACTS, "label_names")},
        fields=fields,
        pixel_range=_read(saved["pixel_range"]),
        label_column=saved.get("label_column"),
    )


def transform_to_json(transform: Transform, path_of: Callable[[Any], str]) -> list[dict[str, Any]]:
    """Each step's name and arguments. `path_of` names a user's function or class, or raises ValueError."""
    ours = _our_steps()
    return [
        {
            "step": type(step).__name__ if type(step) in ours.values() else path_of(type(step)),
            "arguments": {
                field.name: _written(getattr(step, field.name), path_of) for field in dataclasses.fields(step)
            },
        }
        for step in transform.steps
    ]


def transform_from_json(saved: list[dict[str, Any]], find: Callable[[str], Any]) -> Transform:
    """`find` undoes the `path_of` that it was written with."""
    ours = _our_steps()
    return chain(
        *(
            (ours.get(each["step"]) or find(each["step"]))(
                **{name: _read(value, find) for name, value in each["arguments"].items()}
            )
            for each in saved
        )
    )


def _our_steps() -> dict[str, type]:
    def below(kind: Any) -> Iterator[type]:
        for each in kind.__subclasses__():
            yield from (each, *below(each))

    return {each.__name__: each for each in below(Step) if each.__module__.startswith("input_pipeline.")}


def _written(value: Any, path_of: Any = None) -> Any:
    if isinstance(value, Transform):
        return {"steps": transform_to_json(value, path_of), "is_chain": not isinstance(value, Step)}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist(), "dtype": str(value.dtype)}
    if isinstance(value, tuple | list):
        return [_written(each, path_of) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else {"import": path_of(value)}


def _read(value: Any, find: Any = None) -> Any:
    if isinstance(value, dict) and "steps" in value:
        inner = transform_from_json(value["steps"], find)
        return inner if value["is_chain"] else inner.steps[0]
    if isinstance(value, dict):
        return find(value["import"]) if "import" in value else np.array(value["array"], value["dtype"])
    return tuple(_read(each, find) for each in value) if isinstance(value, list) else value
