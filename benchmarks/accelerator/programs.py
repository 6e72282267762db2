"""Counts the kernels, loops and collectives in the text of a program that XLA has compiled."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?(%[\w.-]+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%[\w.-]+ = (.*?) ([a-z][a-z-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_KERNELS = ("fusion", "custom-call", "sort", "copy")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Program(NamedTuple):
    """What a compiled program is made of. The body of a loop counts once.

    Attributes:
        kernels: How many kernels and library calls it launches.
        loops: The trip count of each loop, or None for one that depends on the data.
        collectives: How many collectives it has of each kind.
        collective_bytes: The size of all their results on one device.
    """

    kernels: int
    loops: list[int | None]
    collectives: dict[str, int]
    collective_bytes: int


def parse(text: str) -> Program:
    """Reads the result of `compiled.as_text()`."""
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    kernels, loops, collective_bytes = 0, [], 0
    collectives: collections.Counter[str] = collections.Counter()
    for name, body in _COMPUTATION.findall(text):
        if name in fused:
            continue
        for result, operation, rest in _INSTRUCTION.findall(body):
            if operation in _KERNELS:
                kernels += 1
            elif operation == "while":
                trips = _TRIP_COUNT.search(rest)
                loops.append(int(trips[1]) if trips else None)
            elif operation.removesuffix("-done") in _COLLECTIVES:
                collectives[operation.removesuffix("-done")] += 1
                collective_bytes += _bytes_in(result)
    return Program(kernels, loops, dict(sorted(collectives.items())), collective_bytes)


def _bytes_in(result: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(side) for side in shape.split(",") if side)
        for bits, shape in _ARRAY.findall(result)
    )
