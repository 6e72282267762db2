"""The Long Range Arena's image tasks."""

import math
import re
from typing import Any

import jax

import input_pipeline as ip
from input_pipeline.support import is_path
from train.tasks import loading
from train.tasks.base import Batch
from train.tasks.classification import Classification

_GENERATED = re.compile(r"generated_pathfinder(\d+)")


class LongRangeArena(Classification):
    label_key = "targets"

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, data = self.config, self.config.dataset
        if generated := _GENERATED.fullmatch(data):
            data = ip.pathfinder(int(generated[1]), level=config.level, **config.generator)
        elif is_path(data):
            data = loading.sources(config)
        return ip.recipes.lra(data, level=config.level, **loading.sizing(config), **options)

    def unused_fields(self) -> dict[str, str]:
        dataset, unused = self.config.dataset, super().unused_fields()
        if not _GENERATED.fullmatch(dataset):
            unused["generator"] = f"{dataset} is not generated"
        return unused if "pathfinder" in dataset else unused | {"level": f"{dataset} has no levels"}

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
