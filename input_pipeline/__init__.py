"""A fast, exactly resumable input pipeline for JAX: a batch is a function of (source, order, seed, step)."""

import typing

from input_pipeline import orders as orders
from input_pipeline import recipes as recipes
from input_pipeline import support as support
from input_pipeline.execution.device_data import DeviceData as DeviceData
from input_pipeline.formats.file_list import from_files as from_files
from input_pipeline.formats.load import load as load
from input_pipeline.formats.named.pathfinder_generator import pathfinder as pathfinder
from input_pipeline.loading.export import for_pmap as for_pmap
from input_pipeline.loading.iterator import BatchIterator as BatchIterator
from input_pipeline.loading.loader import Loader as Loader
from input_pipeline.loading.loader import eval_batches as eval_batches
from input_pipeline.schema import DataError as DataError
from input_pipeline.schema import Info as Info
from input_pipeline.sources.arrays import from_arrays as from_arrays
from input_pipeline.sources.concat import concat as concat
from input_pipeline.sources.objects import as_source as as_source
from input_pipeline.sources.source import Source as Source
from input_pipeline.sources.split import few_shot as few_shot
from input_pipeline.sources.split import folds as folds
from input_pipeline.sources.split import split as split
from input_pipeline.transforms.base import Transform as Transform
from input_pipeline.transforms.base import chain as chain
from input_pipeline.transforms.choices import maybe as maybe
from input_pipeline.transforms.choices import one_of as one_of
from input_pipeline.transforms.color import color_jitter as color_jitter
from input_pipeline.transforms.color import colorize as colorize
from input_pipeline.transforms.color import cutout as cutout
from input_pipeline.transforms.color import grayscale as grayscale
from input_pipeline.transforms.color import normalize as normalize
from input_pipeline.transforms.color import random_erasing as random_erasing
from input_pipeline.transforms.functions import map_batch as map_batch
from input_pipeline.transforms.functions import map_examples as map_examples
from input_pipeline.transforms.functions import map_numpy as map_numpy
from input_pipeline.transforms.geometry import alternating_flip as alternating_flip
from input_pipeline.transforms.geometry import center_crop as center_crop
from input_pipeline.transforms.geometry import large_scale_jitter as large_scale_jitter
from input_pipeline.transforms.geometry import random_crop as random_crop
from input_pipeline.transforms.geometry import random_flip as random_flip
from input_pipeline.transforms.geometry import random_quarter_turn as random_quarter_turn
from input_pipeline.transforms.geometry import random_resized_crop as random_resized_crop
from input_pipeline.transforms.geometry import random_rotate as random_rotate
from input_pipeline.transforms.geometry import random_scale as random_scale
from input_pipeline.transforms.geometry import random_vertical_flip as random_vertical_flip
from input_pipeline.transforms.geometry import resize as resize
from input_pipeline.transforms.geometry import resize_with_pad as resize_with_pad
from input_pipeline.transforms.labels import cutmix as cutmix
from input_pipeline.transforms.labels import mixup as mixup
from input_pipeline.transforms.labels import one_hot as one_hot
from input_pipeline.transforms.latents import sample_latents as sample_latents
from input_pipeline.transforms.noise import add_noise as add_noise
from input_pipeline.transforms.policies import gaussian_blur as gaussian_blur
from input_pipeline.transforms.policies import rand_augment as rand_augment
from input_pipeline.transforms.policies import solarize as solarize
from input_pipeline.transforms.policies import trivial_augment as trivial_augment
from input_pipeline.transforms.text import tokenize as tokenize
from input_pipeline.transforms.views import views as views

# Each line above makes a name public. Type checkers know that from the `as`.
if not typing.TYPE_CHECKING:
    __all__ = ["orders", "recipes", "support", *(k for k, value in globals().items() if callable(value))]
