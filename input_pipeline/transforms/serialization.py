"""Converts a source's `Info` and a transform to JSON and back, so that a trained model needs no data.

Workdirs store this JSON, so the names of the built-in steps and their arguments are part of a stored format.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from input_pipeline.schema import KINDS, EncodedImageField, EncodedLabelMapField, Field, Info
from input_pipeline.transforms.base import Step, Transform, chain
from input_pipeline.transforms.tokenizers import siglip_tokenizer, word_tokenizer

_PLAIN_ATTRIBUTES = ("name", "num_classes", "origin", "generated")
_TOKENIZERS: dict[str, Any] = {cls.__name__: cls for cls in (siglip_tokenizer, word_tokenizer)}


def info_to_json(info: Info) -> dict[str, Any]:
    """Converts a source's `Info` to the JSON form that a workdir keeps.

    Args:
        info: The `Info` to convert.

    Returns:
        A dict of JSON values. It describes the examples, and leaves out where they are stored.
    """
    attributes = (*_PLAIN_ATTRIBUTES, "encoded", "pixel_range", "label_column")
    return {
        **{name: _to_json(getattr(info, name)) for name in attributes},
        "fields": {name: [_to_json(shape), str(dtype)] for name, (shape, dtype) in info.fields.items()},
        "label_names": {field: _to_json(list(names)) for field, names in info.label_names.items()},
        "roles": info.roles,
        **({"category_ids": list(info.category_ids)} if info.category_ids else {}),
    }


def info_from_json(saved: Mapping[str, Any]) -> Info:
    """Rebuilds an `Info` from its JSON form.

    Args:
        saved: The result of `info_to_json`.

    Returns:
        An `Info` that describes the same examples, and has no store.
    """
    fields = {name: Field(tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in saved["fields"].items()}
    encoded = {"image": EncodedImageField, "label_map": EncodedLabelMapField} if saved["encoded"] else {}
    for name, role in saved["roles"].items():
        if name in fields:
            fields[name] = fields[name].as_kind(encoded.get(role, KINDS[role]))
    return Info(
        **{name: saved[name] for name in (*_PLAIN_ATTRIBUTES, "label_names")},
        fields=fields,
        pixel_range=_from_json(saved["pixel_range"]),
        label_column=saved.get("label_column"),
        category_ids=saved.get("category_ids"),
    )


def transform_to_json(transform: Transform, path_of: Callable[[Any], str]) -> list[dict[str, Any]]:
    """Converts a transform to the JSON form that a workdir keeps.

    Args:
        transform: The transform to convert.
        path_of: A function that returns the import path of one of your functions or classes.

    Returns:
        A list with a dict for each step, which holds its name as `"step"`, and its `"arguments"`.

    Raises:
        ValueError: If `path_of` raises it, for something that cannot be imported.
    """
    builtin = _builtin_steps().values()
    saved = []
    for step in transform.steps:
        name = type(step).__name__ if type(step) in builtin else path_of(type(step))
        fields = dataclasses.fields(step)
        arguments = {field.name: _to_json(getattr(step, field.name), path_of) for field in fields}
        saved.append({"step": name, "arguments": arguments})
    return saved


def transform_from_json(saved: list[dict[str, Any]], find: Callable[[str], Any]) -> Transform:
    """Rebuilds a transform from its JSON form.

    Args:
        saved: The result of `transform_to_json`.
        find: A function that returns the function or class at an import path. It is the inverse of `path_of`.

    Returns:
        A chain of the saved steps.
    """
    builtin = _builtin_steps()
    steps = []
    for each in saved:
        step_class = builtin.get(each["step"]) or find(each["step"])
        arguments = {name: _from_json(value, find) for name, value in each["arguments"].items()}
        steps.append(step_class(**arguments))
    return chain(*steps)


def _builtin_steps() -> dict[str, type]:
    """Returns the library's own step classes by name."""
    return {cls.__name__: cls for cls in _subclasses(Step) if cls.__module__.startswith("input_pipeline.")}


def _subclasses(base: type[Step]) -> Iterator[type[Step]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _to_json(value: Any, path_of: Any = None) -> Any:
    """Converts one value. A transform, an array, a tokenizer or an import becomes a dict that says which."""
    if isinstance(value, Transform):
        return {"steps": transform_to_json(value, path_of), "is_chain": not isinstance(value, Step)}
    if type(value) in _TOKENIZERS.values():
        arguments = {name: _to_json(each) for name, each in dataclasses.asdict(value).items()}
        return {"tokenizer": type(value).__name__, "arguments": arguments}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist(), "dtype": str(value.dtype)}
    if isinstance(value, tuple | list):
        return [_to_json(each, path_of) for each in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float | None) else {"import": path_of(value)}


def _from_json(value: Any, find: Any = None) -> Any:
    """Reverses `_to_json`, except that lists become tuples, and bytes stay strings."""
    if isinstance(value, dict) and "steps" in value:
        inner = transform_from_json(value["steps"], find)
        return inner if value["is_chain"] else inner.steps[0]
    if isinstance(value, dict) and "tokenizer" in value:
        return _TOKENIZERS[value["tokenizer"]](**value["arguments"])
    if isinstance(value, dict):
        return find(value["import"]) if "import" in value else np.array(value["array"], value["dtype"])
    return tuple(_from_json(each, find) for each in value) if isinstance(value, list) else value
