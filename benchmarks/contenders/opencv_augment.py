"""RandAugment, SimCLR's colours and label maps in OpenCV, tuned by hand."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import simplejpeg

_SIDE = 224
_LEVELS, _LUMA = np.arange(256), np.array([[0.299, 0.587, 0.114]] * 3)
_SMOOTH, _SAME = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13, np.pad([[1.0]], 1)


def _looked_up(image: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, levels.clip(0, 255).astype(np.uint8))


def _contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = _LUMA[0] @ cv2.mean(image)[:3]
    return _looked_up(image, mean + factor * (_LEVELS - mean))


def _saturation(factor: float) -> np.ndarray:
    return _LUMA + factor * (np.eye(3) - _LUMA)


def rand_augment(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies RandAugment with timm's operations and strengths."""
    for _ in range(2):
        if rng.random() < 0.5:
            image = _one_operation(image, rng)
    return image


def _one_operation(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    m = min(rng.normal(0.9, 0.05), 1)
    signed = m if rng.random() < 0.5 else -m
    factor = 1 + 0.9 * signed

    def moved(matrix: Any) -> np.ndarray:
        method = cv2.INTER_LINEAR if rng.random() < 0.5 else cv2.INTER_CUBIC
        matrix = np.asarray(matrix, float)
        return cv2.warpAffine(image, matrix, (_SIDE, _SIDE), flags=method, borderValue=(128, 128, 128))

    def by_channel(change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return cv2.merge(list(map(change, cv2.split(image))))

    operations: list[Callable[[], np.ndarray]] = [
        lambda: moved(cv2.getRotationMatrix2D((_SIDE / 2, _SIDE / 2), 30 * signed, 1)),
        lambda: moved([[1, 0.3 * signed, 0], [0, 1, 0]]),
        lambda: moved([[1, 0, 0], [0.3 * signed, 1, 0]]),
        lambda: moved([[1, 0, 0.45 * _SIDE * signed], [0, 1, 0]]),
        lambda: moved([[1, 0, 0], [0, 1, 0.45 * _SIDE * signed]]),
        lambda: by_channel(lambda x: cv2.normalize(x, x, 0, 255, cv2.NORM_MINMAX)),
        lambda: by_channel(cv2.equalizeHist),
        lambda: ~image,
        lambda: image & np.uint8(256 - (16 << int(4 * m))),
        lambda: _looked_up(image, np.where(256 * (1 - m) > _LEVELS, _LEVELS, 255 - _LEVELS)),
        lambda: _looked_up(image, _LEVELS + 110 * m * (_LEVELS < 128)),
        lambda: cv2.transform(image, _saturation(factor)),
        lambda: _contrast(image, factor),
        lambda: cv2.convertScaleAbs(image, alpha=factor),
        lambda: cv2.filter2D(image, -1, _SMOOTH + factor * (_SAME - _SMOOTH)),
    ]
    return operations[rng.integers(len(operations))]()


def simclr_colours(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.8:
        brightness, contrast, saturation = rng.uniform(0.2, 1.8, 3)
        hue = cv2.Rodrigues(np.full(3, rng.uniform(-0.2, 0.2) * 2 * np.pi / 3**0.5))[0]
        image = _contrast(cv2.convertScaleAbs(image, alpha=brightness), contrast)
        image = cv2.transform(image, hue @ _saturation(saturation))
    if rng.random() < 0.2:
        image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.1, 2.0)) if rng.random() < 0.5 else image


def with_label_maps(
    photos: np.ndarray, masks: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Scaling, padding, cropping and flipping are one warp, straight into the batch."""
    images, maps = (np.empty((len(photos), _SIDE, _SIDE, *more), np.uint8) for more in ((3,), ()))
    for photo, mask, image, labels in zip(photos, masks, images, maps, strict=True):
        pixels, factor = simplejpeg.decode_jpeg(photo, strict=False), rng.uniform(0.5, 2.0)
        top, left = rng.random(2) * (_SIDE - factor * np.array(pixels.shape[:2]))
        across = [factor, 0, left] if rng.random() < 0.5 else [-factor, 0, _SIDE - 1 - left]
        matrix, classes = np.array([across, [0, factor, top]]), cv2.imdecode(np.frombuffer(mask, np.uint8), 0)
        cv2.warpAffine(pixels, matrix, (_SIDE, _SIDE), image)
        cv2.warpAffine(
            np.asarray(classes), matrix, (_SIDE, _SIDE), labels, cv2.INTER_NEAREST, borderValue=(255,)
        )
    return images, maps
