"""A fast, exactly resumable input pipeline for JAX: a batch is a function of (source, seed, step)."""

from input_pipeline import recipes
from input_pipeline.base.errors import DataError
from input_pipeline.datasets import load
from input_pipeline.datasets.formats.file_list import from_files
from input_pipeline.datasets.pathfinder.generator import pathfinder
from input_pipeline.interop.exports import for_pmap
from input_pipeline.loading.iterator import BatchIterator
from input_pipeline.loading.loader import Loader, eval_batches
from input_pipeline.sources.arrays import from_arrays
from input_pipeline.sources.objects import as_source
from input_pipeline.sources.source import Info, Source
from input_pipeline.sources.subsets import few_shot
from input_pipeline.transforms.base import Transform, chain, map_batch, map_examples
from input_pipeline.transforms.geometry import (
    center_crop,
    random_crop,
    random_flip,
    random_resized_crop,
    resize,
)
from input_pipeline.transforms.labels import cutmix, mixup, one_hot
from input_pipeline.transforms.noise import add_noise
from input_pipeline.transforms.pixels import color_jitter, colorize, cutout, grayscale, normalize

__all__ = [
    "BatchIterator",
    "DataError",
    "Info",
    "Loader",
    "Source",
    "Transform",
    "add_noise",
    "as_source",
    "center_crop",
    "chain",
    "color_jitter",
    "colorize",
    "cutmix",
    "cutout",
    "eval_batches",
    "few_shot",
    "for_pmap",
    "from_arrays",
    "from_files",
    "grayscale",
    "load",
    "map_batch",
    "map_examples",
    "mixup",
    "normalize",
    "one_hot",
    "pathfinder",
    "random_crop",
    "random_flip",
    "random_resized_crop",
    "recipes",
    "resize",
]
