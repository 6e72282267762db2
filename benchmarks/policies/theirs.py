"""What timm and torchvision draw, recorded as they run, and what big_vision's definition would."""

import functools
import math
import random
from typing import Any
from unittest import mock

from PIL import Image

from benchmarks.policies.definitions import BIG_VISION
from benchmarks.policies.ours import Operation

_MOVES = list(BIG_VISION)[:5]


def drawn(space: str, count: int, side: int) -> list[Operation]:
    random.seed(0)
    if space == "big_vision":
        names = random.choices(list(BIG_VISION), k=2 * count)
        return [Operation(x, BIG_VISION[x] * (random.choice((1, -1)) if x in _MOVES else 1)) for x in names]
    image = Image.new("RGB", (side, side))
    found = _timm(image, count) if space == "timm" else _torchvision(space, image, count)
    return [_plainly(*each) for each in found]


def _plainly(name: str, amount: float) -> Operation:
    """Pixels cannot tell these apart."""
    if name in (*_MOVES, "Solarize") and not amount:
        return Operation("Invert" if name == "Solarize" else "Identity")
    return Operation(name, amount)


def _timm(image: Image.Image, count: int) -> list[tuple[str, float]]:
    import numpy as np
    from timm.data.auto_augment import rand_augment_transform

    def record(name: str, image: Image.Image, amount: float = 0, **_: Any) -> Image.Image:
        unit = image.width if name.endswith("Rel") else 1
        found.append((name.removesuffix("Increasing").removesuffix("Rel"), amount * unit))
        return image

    np.random.seed(0)
    policy, found = rand_augment_transform("rand-m9-mstd0.5-inc1", {}), list[tuple[str, float]]()
    for operation in policy.ops:
        operation.aug_fn = functools.partial(record, operation.name)
    for _ in range(count):
        policy(image)
    return found + [("Identity", 0)] * (2 * count - len(found))


def _torchvision(space: str, image: Image.Image, count: int) -> list[tuple[str, float]]:
    import torch
    from torchvision.transforms import autoaugment

    def record(image: Image.Image, name: str, amount: float, **_: Any) -> Image.Image:
        is_factor = name in ("Brightness", "Color", "Contrast", "Sharpness")
        found.append((name, math.trunc(amount) if name.startswith("Translate") else amount + is_factor))
        return image

    torch.manual_seed(0)
    policy = autoaugment.RandAugment() if space == "torchvision" else autoaugment.TrivialAugmentWide()
    found: list[tuple[str, float]] = []
    with mock.patch.object(autoaugment, "_apply_op", record):
        for _ in range(count):
            policy(image)
    return found
