"""Whether the devices make the batches that one CPU does."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import input_pipeline as ip
from train import hosts as mesh

_FAR_STEP = 1_000_003
# Of a field's largest value. A product rounded to TF32 or bfloat16 is off by 50 to 400 times this.
FLOAT_TOLERANCE = 1e-5


class Agreement(NamedTuple):
    """The worst over every field. Integers must be equal."""

    gap: float
    field: str

    @property
    def holds(self) -> bool:
        return self.gap <= FLOAT_TOLERANCE

    def __str__(self) -> str:
        if not self.holds:
            return f"**{self.field} differs by {self.gap:.1e}**"
        return f"within {self.gap:.0e}" if self.gap else "equal"


def of_recipe(recipe: ip.recipes.Recipe, seed: int) -> Agreement:
    """Training batches, alone and as a train step makes them, and the first batch of evaluation."""
    passed = recipe.eval(recipe.eval_splits[-1])
    on_cpu = ip.eval_batches(passed.source, passed.batch_size, transform=passed.transform, sharding=_cpu())
    return max(_of_loader(recipe.train, seed), compare(next(iter(passed)), next(iter(on_cpu))))


def of_other_transforms(batch_size: int) -> dict[str, Agreement]:
    """What no config runs on the devices. The resizes are matrix products there."""
    images = np.random.default_rng(0).integers(0, 256, (256, 40, 48, 3), np.uint8)
    source = ip.from_arrays({"image": images, "label": np.arange(len(images)) % 10})
    chains = {
        "random_resized_crop": ip.random_resized_crop(32, antialias=False),
        "resize, antialiased": ip.resize(17, antialias=True),
        "color_jitter": ip.color_jitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1),
        "grayscale": ip.grayscale(),
        "mixup": ip.chain(ip.normalize(), ip.one_hot(10), ip.mixup(0.2)),
        "random_erasing": ip.chain(ip.normalize(), ip.random_erasing(noise=True)),
        "cutmix": ip.chain(ip.normalize(), ip.one_hot(10), ip.cutmix(1.0)),
    }
    return {
        name: _of_loader(ip.Loader(source, batch_size, transform=chain, sharding=mesh.by_rows()), seed=0)
        for name, chain in chains.items()
    }


def _of_loader(loader: ip.Loader, seed: int) -> Agreement:
    on_cpu = ip.Loader(
        loader.source, loader.batch_size, seed=seed, transform=loader.transform, sharding=_cpu()
    )
    as_in_a_step = jax.jit(loader.transform.__call__)(*loader.raw(_FAR_STEP))
    return max(compare(loader[0], on_cpu[0]), compare(as_in_a_step, on_cpu[_FAR_STEP]))


def compare(batch: dict[str, jax.Array], on_cpu: dict[str, jax.Array]) -> Agreement:
    found, wanted = mesh.to_host(batch), jax.device_get(on_cpu)
    return max(Agreement(_gap(found[name], wanted[name]), name) for name in wanted)


def _gap(found: np.ndarray, wanted: np.ndarray) -> float:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return np.inf
    difference = np.abs(found.astype(np.float64) - wanted).max()
    scale = max(np.abs(wanted).max(), 1) if wanted.dtype.kind == "f" else 1
    return np.inf if np.isnan(difference) else float(difference / scale)


def _cpu() -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(backend="cpu")[:1], ("batch",)), PartitionSpec("batch"))
