"""Checks that the devices make the same batches as one CPU."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import input_pipeline as ip
from train import hosts as mesh

_FAR_STEP = 1_000_000_003
# Of a field's largest value. A product rounded to TF32 or bfloat16 is off by 50 to 400 times this.
FLOAT_TOLERANCE = 1e-5
# More than one of 255 levels is of a normalized image's largest value, and less than two.
_ONE_LEVEL = 0.01
# Where the devices run several steps that round, a later one enlarges the rare level that an earlier one is
# off by. This share of an image field's values may then differ by up to this many levels.
_ENLARGED_SHARE, _ENLARGED_LEVELS = 0.001, 32


class Agreement(NamedTuple):
    """The worst over every field. Integers must be equal, except for images that a step has rounded."""

    gap: float
    field: str

    @property
    def holds(self) -> bool:
        return self.gap <= FLOAT_TOLERANCE

    def __str__(self) -> str:
        if not self.holds:
            return f"**{self.field} differs by {self.gap:.1e}**"
        return f"within {self.gap:.0e}" if self.gap else "equal"


def of_recipe(recipe: ip.recipes.Recipe, data: ip.DeviceData | None) -> Agreement:
    """Compares training batches, from the host and from `data`, and the first batch of evaluation."""
    passed = recipe.eval(recipe.eval_splits[-1])
    on_cpu = ip.eval_batches(passed.source, passed.batch_size, transform=passed.transform, sharding=_cpu())
    evaluated = compare(next(iter(passed)), next(iter(on_cpu)), is_rounded=_rounds(passed.transform))
    return max(_of_loader(recipe.train, data, is_rounded=_rounds(recipe.train.transform)), evaluated)


def _rounds(transform: ip.Transform) -> bool:
    rounding = ip.resize, ip.random_resized_crop, ip.random_scale, ip.color_jitter
    return any(isinstance(step, rounding) for step in ip.support.steps_within(transform))


def of_other_transforms(batch_size: int) -> dict[str, Agreement]:
    """What no config runs on the devices. The resizes are matrix products there.

    The images are float32, so that no rounding to bytes hides a loss of precision.
    """
    images = np.random.default_rng(0).integers(0, 256, (256, 40, 48, 3), np.uint8)
    fields = {"image": images.astype(np.float32), "label": np.arange(len(images)) % 10}
    source = ip.from_arrays(fields, pixel_range=(0, 255))
    chains = {
        "random_resized_crop": ip.random_resized_crop(32, antialias=False),
        "resize, antialiased": ip.resize(17, antialias=True),
        "color_jitter": ip.color_jitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1),
        "grayscale": ip.grayscale(),
        "mixup": ip.chain(ip.normalize(), ip.one_hot(10), ip.mixup(0.2)),
        "random_erasing": ip.chain(ip.normalize(), ip.random_erasing(noise=True)),
        "cutmix": ip.chain(ip.normalize(), ip.one_hot(10), ip.cutmix(1.0)),
    }
    loaders = {
        name: ip.Loader(source, batch_size, transform=chain, sharding=mesh.by_rows())
        for name, chain in chains.items()
    }
    return {name: _of_loader(loader, loader.on_device()) for name, loader in loaders.items()}


def _of_loader(loader: ip.Loader, data: ip.DeviceData | None, is_rounded: bool = False) -> Agreement:
    options: dict[str, Any] = {"seed": loader.seed, "order": loader.order, "transform": loader.transform}
    on_cpu = ip.Loader(loader.source, loader.batch_size, sharding=_cpu(), **options)
    as_in_a_step = jax.jit(loader.transform.__call__)(*loader.raw(_FAR_STEP))
    pairs = [(loader[0], on_cpu[0]), (as_in_a_step, on_cpu[_FAR_STEP])]
    agreements = [compare(batch, wanted, is_rounded) for batch, wanted in pairs]
    if data and is_rounded:  # The host's kernels round in their own way, so the CPU takes the devices' path.
        wanted = on_cpu.on_device().batch(_FAR_STEP)
        agreements.append(compare(data.batch(_FAR_STEP), wanted, is_rounded, _ENLARGED_SHARE))
    elif data:
        agreements.append(compare(data.batch(_FAR_STEP), on_cpu[_FAR_STEP]))
    return max(agreements)


def compare(
    batch: dict[str, jax.Array], on_cpu: dict[str, jax.Array], is_rounded: bool = False, spared: float = 0
) -> Agreement:
    """With `is_rounded`, images may differ by one level, and the share `spared` of their values by more."""
    found, wanted = mesh.to_host(batch), jax.device_get(on_cpu)
    return max(Agreement(_gap(found[name], wanted[name], is_rounded, spared), name) for name in wanted)


def _gap(found: np.ndarray, wanted: np.ndarray, is_rounded: bool, spared: float) -> float:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return np.inf
    is_rounded_image = is_rounded and wanted.ndim >= 4
    differences = np.abs(found.astype(np.float64) - wanted)
    if not np.isfinite(differences).all():
        return np.inf
    scale = max(np.abs(wanted).max(), 1) if wanted.dtype.kind == "f" else 1
    level = _ONE_LEVEL if wanted.dtype.kind == "f" else 1
    gap = differences.max() / scale
    if is_rounded_image:
        gap = max(np.quantile(differences, 1 - spared) / scale - level, gap - _ENLARGED_LEVELS * level, 0)
    return float(gap)


def _cpu() -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(backend="cpu")[:1], ("batch",)), PartitionSpec("batch"))
