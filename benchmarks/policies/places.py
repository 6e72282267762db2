"""RandAugment's cost in each place where it could run, on this machine's first device."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from benchmarks.runner import batches_a_second
from input_pipeline.transforms import edits
from input_pipeline.transforms.rng import Rng

_BATCH, _TURNS = 64, 3
_UNDER_JIT = {"one by one": edits.one_by_one, "all at once": edits.all_at_once}
PLACES = ("On the host", *(f"Under `jit`, {name}" for name in _UNDER_JIT))


def rates(images: np.ndarray, seconds: float) -> list[float]:
    """Images a second, in the order of PLACES. Under `jit` they are on the device already."""
    policy, one = ip.rand_augment(), jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    source, kinds = ip.from_arrays({"image": images}), policy.edit_kinds(images.shape)
    plain = ip.Loader(source, _BATCH, sharding=one)

    def under_jit(over: edits.MapOverImages, batch: Any, draws: Any) -> jax.Array:
        table = policy.edits(batch["image"].shape, Rng(draws.keys, "rand_augment/0"))
        return edits.apply_edits(batch["image"], table, kinds, over)

    held = [plain.raw(step) for step in range(8)]
    streams: list[Iterator[Any]] = [iter(ip.Loader(source, _BATCH, transform=policy, sharding=one))]
    for over in _UNDER_JIT.values():
        streams.append(itertools.starmap(jax.jit(functools.partial(under_jit, over)), itertools.cycle(held)))
    turns = [
        [(batches_a_second(x, 0.3), batches_a_second(x, seconds))[1] for x in streams] for _ in range(_TURNS)
    ]
    return [_BATCH * statistics.median(each) for each in zip(*turns, strict=True)]
