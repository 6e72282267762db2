"""The Long Range Arena's image tasks."""

import math
import re
from typing import Any

import jax

import input_pipeline as ip
from input_pipeline.support import is_path, unknown_name
from train.tasks import loading
from train.tasks.architectures import classifier
from train.tasks.base import Batch
from train.tasks.classification import Classification

_GENERATED = re.compile(r"generated_pathfinder(\d+)")
_INPUT_FORMS = ("sequence", "tokens", "image")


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

    def _input_form(self) -> str:
        """What the model's class says that it takes."""
        form = getattr(classifier(self.config).func, "input_form", "sequence")
        if form not in _INPUT_FORMS:
            raise unknown_name(f"input_form of {self.config.model}:", form, _INPUT_FORMS)
        return form

    def input_shape(self) -> tuple[int, ...]:
        length = math.prod(image := super().input_shape())
        return {"sequence": (length, 1), "tokens": (length,), "image": image}[self._input_form()]

    def inputs(self, batch: Batch) -> jax.Array:
        # A convolution pads with zeros, so its black must be zero too.
        forms = {"sequence": self.images(batch), "tokens": batch["inputs"], "image": batch["inputs"] / 127.5}
        return forms[self._input_form()].reshape(len(batch["inputs"]), *self.input_shape())

    def images(self, batch: Batch) -> jax.Array:
        return batch["inputs"] / 127.5 - 1
