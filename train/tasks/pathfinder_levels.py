"""Pathfinder at a level, and a curriculum that starts a run on the easier ones."""

import logging
import re
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import input_pipeline as ip
from train.settings.fields import LEVELS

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
