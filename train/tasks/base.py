"""What the train loop asks of a task."""

import abc
from typing import Any

import jax
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

from input_pipeline.recipes import Recipe

Batch = dict[str, jax.Array]


class Task(abc.ABC):
    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.data = self.load_data(batch_size=config.batch_size, seed=config.seed, data_dir=config.data_dir)

    @abc.abstractmethod
    def load_data(self, **options: Any) -> Recipe:
        """Calls a recipe, passing on `options`."""

    @abc.abstractmethod
    def create_model(self, rngs: nnx.Rngs) -> nnx.Module: ...

    @abc.abstractmethod
    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Metrics with one value for each example. Training minimises the mean of "loss"."""

    @abc.abstractmethod
    def pictures(self, model: Any, split: str) -> dict[str, Image]:
        """What a person should look at to judge the model."""

    def images(self, batch: Batch) -> jax.Array:
        """A batch's inputs as (B, H, W, C) on -1 to 1, for drawing."""
        return batch["image"]
