"""Hashes a user's function: its code, and the weights and settings that it refers to.

A changed hash tells `Source.map` not to continue an unfinished store. An equal hash proves nothing, because
a function can also depend on files and libraries, so `map` compares the function's output as well.

Every value that the user's code refers to is a setting and is hashed, with two exceptions. What that code
itself assigns or appends to is its own state, such as a counter or a log. The attributes of a library's
objects often differ between runs. In both of those, only code and arrays count, and lists are skipped.
"""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
import xxhash

from input_pipeline.sources.source import Source

_MAX_DEPTH = 32
_SCALARS = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    np.dtype,
    type,
    PurePath,
    enum.Enum,
)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_CHANGING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), Path(__file__).parents[1])
)


def fingerprint(value: Any) -> str:
    """Returns a hash of a function, or of a tuple of functions and values, that is the same in every run."""
    hasher = xxhash.xxh3_128()
    for part in _parts(value, {}, 0, is_setting=True):
        hasher.update(part.encode(errors="backslashreplace") + b"\0" if isinstance(part, str) else part)
    return hasher.hexdigest()


def _parts(value: Any, seen: dict[int, Any], depth: int, *, is_setting: bool) -> Iterator[Any]:
    """Yields the strings and buffers that stand for a value. `seen` keeps alive what has been visited."""
    if isinstance(value, _SCALARS):
        if is_setting:
            yield repr(value)
        return
    is_visited = id(value) in seen and not isinstance(value, tuple)
    if is_visited or depth > _MAX_DEPTH or isinstance(value, types.ModuleType):
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray | jax.Array):
        yield from _array_parts(value)
    elif isinstance(value, Source):
        yield value.digest
    else:
        if isinstance(value, types.FunctionType) and not _is_from_a_library(value):
            yield from _code_parts(value.__code__)
        for member, is_fixed in _members(value, is_setting=is_setting):
            with contextlib.suppress(Exception):  # Inspecting an object, such as a proxy, may fail.
                yield from _parts(member, seen, depth + 1, is_setting=is_fixed)


def _array_parts(array: Any) -> Iterator[Any]:
    yield f"{array.dtype}{array.shape}"
    if isinstance(array, jax.Array):
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        is_whole = array.is_fully_addressable or array.is_fully_replicated
        pieces = jax.device_get([array] if is_whole else [shard.data for shard in array.addressable_shards])
    else:
        pieces = [] if array.dtype.hasobject or isinstance(array, np.memmap) else [array]
    for piece in pieces:
        yield np.ascontiguousarray(piece).reshape(-1).view(np.uint8)


def _is_from_a_library(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)


def _codes_within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_within(constant)


def _code_parts(outer: types.CodeType) -> Iterator[Any]:
    """Yields what some code does, which leaves out its file and its line numbers."""
    for code in _codes_within(outer):
        yield code.co_code
        yield repr(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, frozenset):  # Its order differs between runs.
                yield repr(sorted(map(repr, constant)))
            elif not isinstance(constant, types.CodeType):
                yield repr(constant)


def _members(value: Any, *, is_setting: bool) -> list[tuple[Any, bool]]:
    """Returns the values that a value refers to, each with whether it is a setting."""
    if isinstance(value, types.FunctionType):
        return _function_members(value)
    if isinstance(value, types.CellType):
        return [(value.cell_contents, is_setting)]
    if isinstance(value, types.MethodType):
        return [(value.__func__, False), (value.__self__, is_setting)]
    if isinstance(value, functools.partial):
        return [((value.func, value.args, *value.keywords.items()), True)]
    if isinstance(value, tuple):
        return [(member, is_setting) for member in value]
    if isinstance(value, list):
        return [(member, True) for member in value] if is_setting else []
    if isinstance(value, set | frozenset):
        return [(tuple(sorted((x for x in value if isinstance(x, _SCALARS)), key=repr)), is_setting)]
    if isinstance(value, dict):
        return [(item, is_setting) for item in _in_key_order(value)]
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        return [((type(value), *fields), is_setting), *_code_of(value)]
    state = getattr(value, "__dict__", None)  # A jitted function has the original here, as `__wrapped__`.
    items = _in_key_order(state) if isinstance(state, dict) else []
    has_settings = is_setting and (isinstance(value, _NAMESPACES) or not _is_library_class(type(value)))
    own_methods = (x for x in _methods(type(value)) if x.__name__ != "__init__" and not _is_from_a_library(x))
    written = _names_written(method.__code__ for method in own_methods) if has_settings else set()
    members = [(member, has_settings and name not in written) for name, member in items]
    slots = (slot for base in type(value).__mro__ for slot in vars(base).values())
    names = [slot.__name__ for slot in slots if isinstance(slot, types.MemberDescriptorType)]
    return [*members, *((getattr(value, name, None), False) for name in names), *_code_of(value)]


def _in_key_order(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Returns a dict's items. JAX sorts the dicts that it rebuilds, so their own order means nothing."""
    return sorted(mapping.items(), key=lambda item: item[0] if isinstance(item[0], str) else "")


def _is_library_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file.startswith(_LIBRARY_FOLDERS) if file else kind.__module__ != "__main__"


def _methods(kind: type) -> list[types.FunctionType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.FunctionType)]


def _code_of(value: Any) -> list[tuple[Any, bool]]:
    """Returns the methods of a callable object, such as a model."""
    methods = _methods(type(value)) if callable(value) else []
    return [(x, False) for x in methods if x.__name__ == "__call__" or not x.__name__.startswith("__")]


def _instructions(codes: Iterable[types.CodeType]) -> list[dis.Instruction]:
    return [each for outer in codes for code in _codes_within(outer) for each in dis.get_instructions(code)]


def _names_written(codes: Iterable[types.CodeType]) -> set[str]:
    """Returns the variables and attributes that some code assigns to, or changes in place.

    In `log.append(x)` and `counts[key] += 1`, the name starts where the expression that changes it does.
    """

    def start_of(instruction: dis.Instruction) -> tuple[Any, Any]:
        return instruction.positions[::2] if instruction.positions else (None, None)

    def is_load(instruction: dis.Instruction) -> bool:
        return instruction.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")

    instructions = _instructions(codes)
    changes = {
        start_of(each)
        for each in instructions
        if each.opname in ("STORE_SUBSCR", "STORE_ATTR")
        or (is_load(each) and each.argval in _CHANGING_METHODS)
    }
    return {
        each.argval
        for each in instructions
        if each.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
        or (is_load(each) and start_of(each) in changes)
    }


def _function_members(function: types.FunctionType) -> list[tuple[Any, bool]]:
    if _is_from_a_library(function):  # It may wrap the user's code, or hold the weights.
        return [(cell, False) for cell in function.__closure__ or ()]
    code = function.__code__
    variables: dict[str, Any] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for instruction in _instructions([code]):
        if instruction.opname == "LOAD_GLOBAL":
            variables.setdefault(instruction.argval, function.__globals__.get(instruction.argval))
    written = _names_written([code])
    defaults = function.__defaults__, *(function.__kwdefaults__ or {}).items()
    return [(defaults, True), *((value, name not in written) for name, value in variables.items())]
