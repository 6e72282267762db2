"""Pathfinder's hard level in the random splits on which S4 and S5 report, without torch."""

import re
from collections.abc import Sequence

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.named.pathfinder import Release
from input_pipeline.datasets.pathfinder.metadata import Entry
from input_pipeline.datasets.pathfinder.task import LOOKS

_SEED, _HELD_OUT_SHARE = 42, 0.1


class S5Splits(Release):
    splits = ("train", "validation", "test")

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.name += "_s5"

    def level_of(self, split: str) -> str:
        return "hard"

    def arranged(self, split: str, entries: Sequence[Entry]) -> list[Entry]:
        """They read the metadata files by number, and cut a permutation of the lines."""
        listed = sorted(entries, key=lambda entry: list(map(int, re.findall(r"\d+", entry.where)[-2:])))
        count, held_out = len(listed), int(_HELD_OUT_SHARE * len(listed))
        if not held_out:
            raise DataError(f"{count} images are too few for S5's splits. Use the whole release.")
        parts = np.split(torch_permutation(count, _SEED), [count - 2 * held_out, count - held_out])
        return [listed[index] for index in parts[self.splits.index(split)]]


def torch_permutation(count: int, seed: int) -> np.ndarray:
    """What `torch.randperm` gives on a CPU: a Fisher-Yates shuffle by the Mersenne Twister's raw words."""
    order = list(range(count))
    for place, word in enumerate(np.random.RandomState(seed).randint(2**32, size=count, dtype="u4").tolist()):
        other = place + word % (count - place)
        order[place], order[other] = order[other], order[place]
    return np.array(order)


SPLITS = [S5Splits(side) for side in LOOKS]
