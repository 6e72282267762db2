"""The work that is timed, and who does it."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

import input_pipeline as ip
from input_pipeline.transforms.rng import Rng

Stream = Callable[[ip.Source, int], Iterator[Any]]


class Workload(NamedTuple):
    dataset: str | None  # None for the folder of photos
    batch_size: int
    contenders: dict[str, Stream]
    store_size: int | None = None


def _workload(
    dataset: str | None,
    batch_size: int,
    tf_pipeline: str,
    recipe: Callable[..., ip.recipes.Recipe],
    **options: Any,
) -> Workload:
    def ours(source: ip.Source, size: int) -> Iterator[Any]:
        return iter(recipe({"train": source}, batch_size=size, **options).train)

    def tf_data(source: ip.Source, size: int) -> Iterator[Any]:
        # Imported here, so that only its own process loads TensorFlow.
        return getattr(importlib.import_module("benchmarks.tf_pipelines"), tf_pipeline)(source, size)

    limits = {"noise alone": _noise_alone} if recipe is ip.recipes.denoising else {}
    return Workload(dataset, batch_size, {"input_pipeline": ours, "tf.data": tf_data, **limits})


def _noise_alone(source: ip.Source, batch_size: int) -> Iterator[Any]:
    """The limit: drawing a batch's noise, with nothing read."""
    draw = jax.jit(lambda draws: Rng(draws.keys, "limit").normal("noise", source.info.fields["image"].shape))
    return map(draw, itertools.repeat(ip.Loader(source, batch_size).raw(0)[1]))


WORKLOADS = {
    "augment": _workload("cifar10", 256, "augment", ip.recipes.classification),
    "lra": _workload("cifar10", 256, "lra", ip.recipes.lra),
    "color_mnist": _workload("mnist", 256, "color", ip.recipes.color_mnist),
    "denoise": _workload("mnist", 256, "denoise", ip.recipes.denoising),
    "diffusion": _workload("mnist", 256, "diffusion", ip.recipes.denoising, schedule="cosine"),
    "bit": _workload("cifar10", 128, "bit", ip.recipes.transfer),
    "photos": _workload(None, 64, "photos", ip.recipes.classification),
    "photos_256": _workload(None, 64, "photos", ip.recipes.classification)._replace(store_size=256),
}
