"""The Long Range Arena's image tasks."""

import math
from typing import Any

import jax

import input_pipeline as ip
from input_pipeline.support import is_path, unknown_name
from train.settings.fields import LEVELS
from train.tasks import loading, pathfinder_levels
from train.tasks.architectures import classifier
from train.tasks.base import Batch
from train.tasks.classification import Classification

_INPUT_FORMS = ("sequence", "tokens", "image")


class LongRangeArena(Classification):
    label_key = "targets"

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, options = self.config, options | loading.sizing(self.config)
        if pathfinder_levels.NAME.fullmatch(config.dataset):
            return pathfinder_levels.recipe(config, **options)
        data = loading.sources(config) if is_path(config.dataset) else config.dataset
        return ip.recipes.lra(data, **options)

    def unused_fields(self) -> dict[str, str]:
        config, unused = self.config, super().unused_fields()
        match = pathfinder_levels.NAME.fullmatch(config.dataset)
        if not (match and match["generated"]):
            unused["generator"] = f"{config.dataset} is not generated"
        if match or not is_path(config.dataset):
            unused |= dict.fromkeys(
                [*loading.OPTIONS, "photos"], f"{config.dataset} is read as the benchmark reads it"
            )
        if not match:
            return unused | dict.fromkeys(["level", "curriculum"], f"{config.dataset} has no levels")
        later = LEVELS[LEVELS.index(config.level) :]
        return unused | {f"curriculum.{level}": f"config.level is {config.level}" for level in later}

    def _input_form(self) -> str:
        """What the model's class says that it takes."""
        form = getattr(classifier(self.config, self.run_context.code).func, "input_form", "sequence")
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
