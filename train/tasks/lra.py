"""The Long Range Arena's image tasks."""

import math
from typing import Any

import jax

import input_pipeline as ip
import models
from input_pipeline.datasets.pathfinder.task import LOOKS
from train.tasks.base import Batch
from train.tasks.classification import Classification

_GENERATED = {f"generated_pathfinder{side}": side for side in LOOKS}


class LongRangeArena(Classification):
    label_key = "targets"
    model_classes = (
        ("convnet", models.ConvNet),
        ("ssm", models.StateSpaceModel),
        ("transformer", models.Transformer),
    )

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, data = self.config, self.config.dataset
        if data in _GENERATED:
            data = ip.pathfinder(_GENERATED[data], level=config.level, **config.generator)
        return ip.recipes.lra(data, level=config.level, **options)

    def input_shape(self) -> tuple[int, ...]:
        image = super().input_shape()
        return {"ssm": (math.prod(image), 1), "transformer": (math.prod(image),)}.get(
            self.config.model, image
        )

    def inputs(self, batch: Batch) -> jax.Array:
        # A convolution pads with zeros, so its black must be zero too.
        scaled = {"transformer": batch["inputs"], "convnet": batch["inputs"] / 127.5}
        values = scaled.get(self.config.model, self.images(batch))
        return values.reshape(len(values), *self.input_shape())

    def images(self, batch: Batch) -> jax.Array:
        return batch["inputs"] / 127.5 - 1
