"""The Long Range Arena's image tasks."""

import logging
import math
import re
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import is_path, unknown_name
from train.config_fields import LEVELS
from train.tasks import data as loading
from train.tasks.base import Batch
from train.tasks.classification import Classification, classifier

# Pathfinder at a level, and a curriculum that starts a run on the easier ones.


NAME = re.compile(r"(?P<generated>generated_)?pathfinder(?P<side>\d+)(?(generated)|(_s5)?)")

_log = logging.getLogger(__name__)


class _Curriculum(ip.orders.staged):
    """Its stages stretch when a run grows, as the learning rate's schedule does, so a position omits them."""

    @property
    def name(self) -> str:
        return "curriculum"

    def digest(self, source_digest: str) -> str:
        return source_digest


def stages(config: ConfigDict) -> dict[str, float]:
    """The share of the run that each level before `config.level` has."""
    shares = config.curriculum
    return {level: shares[level] for level in LEVELS[: LEVELS.index(config.level)] if shares.get(level)}


def recipe(config: ConfigDict, **options: Any) -> ip.recipes.Recipe:
    plain, shares = _of_level(config, config.level, options), stages(config)
    if not shares:
        return plain
    if sum(shares.values()) >= 1:
        raise ValueError(f"config.curriculum leaves no step for the {config.level} level. Lower its shares.")
    if "order" in options:
        raise ValueError("A curriculum is an order of its own. Unset config.order, or set its shares to 0.")
    _log.info(
        "The run starts with a curriculum: %s.", ", ".join(f"{v:.0%} on {k}" for k, v in shares.items())
    )
    train = ip.concat(*(_of_level(config, x, options).train.source for x in shares), plain.train.source)
    epochs = config.num_epochs
    examples = epochs * len(train) if epochs else config.num_steps * config.batch_size
    order = _Curriculum([int(each) for each in np.rint(examples * np.array(list(shares.values())))])
    held_out = {split: plain.eval(split).source for split in plain.eval_splits}
    return ip.recipes.lra({"train": train, **held_out}, order=order, **options)


def _of_level(config: ConfigDict, level: str, options: dict[str, Any]) -> ip.recipes.Recipe:
    data = config.dataset if level == config.level else config.dataset.removesuffix("_s5")
    if (match := NAME.fullmatch(data)) and match["generated"]:
        data = ip.pathfinder(int(match["side"]), level=level, **config.generator)
    return ip.recipes.lra(data, level=level, **options)


# The Long Range Arena's image tasks.


_INPUT_FORMS = ("sequence", "tokens", "image")


class LongRangeArena(Classification):
    label_key = "targets"

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, options = self.config, options | loading.sizing(self.config)
        if NAME.fullmatch(config.dataset):
            return recipe(config, **options)
        data = loading.sources(config) if is_path(config.dataset) else config.dataset
        return ip.recipes.lra(data, **options)

    def unused_fields(self) -> dict[str, str]:
        config, unused = self.config, super().unused_fields()
        match = NAME.fullmatch(config.dataset)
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
