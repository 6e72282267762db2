"""Means over examples that merge exactly across batches."""

from collections.abc import Mapping

import jax
import numpy as np
from clu.metrics import Average

Means = dict[str, Average]


def of_batch(values: Mapping[str, jax.Array], mask: jax.Array | None = None) -> Means:
    """`values` has one number for each example: CLU would ignore the mask of a scalar.

    Integers are left out, and so are names that start with "_".
    """
    return {
        name: Average.from_model_output(value, mask=mask)
        for name, value in values.items()
        if value.dtype.kind not in "iu" and not name.startswith("_")
    }


def merge(total: Means, batch: Means) -> Means:
    """Adds on the host, so that it launches nothing on the devices."""
    batch = jax.device_get(batch)
    return {name: total[name].merge(mean) if name in total else mean for name, mean in batch.items()}


def to_sums(means: Means) -> dict[str, tuple[float, int]]:
    """Returns each mean's total and count, for a checkpoint."""
    return {name: (float(mean.total), int(mean.count)) for name, mean in means.items()}


def from_sums(sums: Mapping[str, tuple[float, int]]) -> Means:
    return {name: Average(np.float32(total), np.int32(count)) for name, (total, count) in sums.items()}


def compute(means: Means) -> dict[str, float]:
    return {name: float(mean.compute()) for name, mean in means.items()}
