"""The Long Range Arena's image tasks, with a curriculum that starts Pathfinder on its easier levels."""

import logging
import math
import re
from typing import Any

import jax
from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import is_path, unknown_name
from train.config_fields import LEVELS
from train.tasks.base import Batch
from train.tasks.classification import Classification
from train.tasks.data import LOAD_OPTIONS, load_sources, resize_options
from train.tasks.model_choice import choose_model

_PATHFINDER_NAME = re.compile(r"(?P<generated>generated_)?pathfinder(?P<side>\d+)(?(generated)|(_s5)?)")
_INPUT_FORMS = ("sequence", "tokens", "image")

_log = logging.getLogger(__name__)


class _Curriculum(ip.orders.staged):
    """A staged order whose saved position omits the lengths of its stages.

    The stages can then stretch when a run grows, as the learning rate's schedule does.
    """

    @property
    def name(self) -> str:
        return "curriculum"

    def digest(self, source_digest: str) -> str:
        return source_digest


def _pathfinder_recipe(config: ConfigDict, **options: Any) -> ip.recipes.Recipe:
    """Returns the recipe for `config.level`. Its training stream starts with any curriculum."""
    final = _level_recipe(config, config.level, options)
    easier = LEVELS[: LEVELS.index(config.level)]
    shares = {level: config.curriculum[level] for level in easier if config.curriculum.get(level)}
    if not shares:
        return final
    if sum(shares.values()) >= 1:
        raise ValueError(f"config.curriculum leaves no step for the {config.level} level. Lower its shares.")
    if "order" in options:
        raise ValueError("A curriculum is an order of its own. Unset config.order, or set its shares to 0.")
    stages = ", ".join(f"{share:.0%} on {level}" for level, share in shares.items())
    _log.info("The run starts with a curriculum: %s.", stages)
    easier_sources = [_level_recipe(config, level, options).train.source for level in shares]
    train = ip.concat(*easier_sources, final.train.source)
    epochs = config.num_epochs
    examples = epochs * len(train) if epochs else config.num_steps * config.batch_size
    order = _Curriculum([round(examples * share) for share in shares.values()])
    held_out = {split: final.eval(split).source for split in final.eval_splits}
    return ip.recipes.lra({"train": train, **held_out}, order=order, **options)


def _level_recipe(config: ConfigDict, level: str, options: dict[str, Any]) -> ip.recipes.Recipe:
    data = config.dataset if level == config.level else config.dataset.removesuffix("_s5")
    match = _PATHFINDER_NAME.fullmatch(data)
    if match and match["generated"]:
        data = ip.pathfinder(int(match["side"]), level=level, **config.generator)
    return ip.recipes.lra(data, level=level, **options)


class LongRangeArena(Classification):
    """Trains a classifier on the sequence of an image's gray pixels. Its name in a config is `lra`.

    There is no augmentation. The losses, metrics and pictures are those of `Classification`.

    **Your own model** is called as `model(inputs)`, and returns logits of shape `(B, num_classes)`. It may
    have a `start_from` method, as in `Classification`. The attribute `input_form` of its class chooses the
    inputs:

    | `input_form` | `input_shape` | Values |
    |---|---|---|
    | `"sequence"`, the default | `(length, 1)` | Floats from -1 to 1 |
    | `"tokens"` | `(length,)` | int32 from 0 to 255 |
    | `"image"` | `(H, W, 1)` | Floats from 0 to 2, so that black equals a convolution's zero padding |
    """

    label_key = "targets"

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config = self.config
        options |= resize_options(config)
        if _PATHFINDER_NAME.fullmatch(config.dataset):
            return _pathfinder_recipe(config, **options)
        data = load_sources(config) if is_path(config.dataset) else config.dataset
        return ip.recipes.lra(data, **options)

    def unused_fields(self) -> dict[str, str]:
        config = self.config
        unused = super().unused_fields()
        match = _PATHFINDER_NAME.fullmatch(config.dataset)
        if not (match and match["generated"]):
            unused["generator"] = f"{config.dataset} is not generated"
        if match or not is_path(config.dataset):
            unused |= dict.fromkeys(
                [*LOAD_OPTIONS, "photos"], f"{config.dataset} is read as the benchmark reads it"
            )
        if not match:
            return unused | dict.fromkeys(["level", "curriculum"], f"{config.dataset} has no levels")
        later = LEVELS[LEVELS.index(config.level) :]
        return unused | {f"curriculum.{level}": f"config.level is {config.level}" for level in later}

    def _input_form(self) -> str:
        """Returns the form of input that the model's class asks for."""
        form = getattr(choose_model(self.config, self.run_context.code).func, "input_form", "sequence")
        if form not in _INPUT_FORMS:
            raise unknown_name(f"input_form of {self.config.model}:", form, _INPUT_FORMS)
        return form

    def input_shape(self) -> tuple[int, ...]:
        image = super().input_shape()
        length = math.prod(image)
        return {"sequence": (length, 1), "tokens": (length,), "image": image}[self._input_form()]

    def inputs(self, batch: Batch) -> jax.Array:
        # A convolution pads with zeros, so its black must be zero too.
        forms = {"sequence": self.images(batch), "tokens": batch["inputs"], "image": batch["inputs"] / 127.5}
        return forms[self._input_form()].reshape(len(batch["inputs"]), *self.input_shape())

    def images(self, batch: Batch) -> jax.Array:
        return batch["inputs"] / 127.5 - 1
