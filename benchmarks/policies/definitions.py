"""Each operation by its name and amount: as Pillow does it, and as big_vision defines it in TensorFlow."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from input_pipeline.io.packages import import_tensorflow

# At magnitude 10. Each is as likely as the next, and the first five have either sign.
BIG_VISION = {"Rotate": 30, "ShearX": 0.3, "ShearY": 0.3, "TranslateX": 100, "TranslateY": 100}
BIG_VISION |= dict.fromkeys(["Color", "Contrast", "Brightness", "Sharpness"], 1.9)
BIG_VISION |= {"Posterize": 4, "Solarize": 256, "SolarizeAdd": 110, "Cutout": 80}
BIG_VISION |= dict.fromkeys(["AutoContrast", "Equalize", "Invert"], 0)


def _matrices(amount: float) -> dict[str, tuple[float, ...]]:
    return {
        "ShearX": (1, amount, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, amount, 1, 0),
        "TranslateX": (1, 0, amount, 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, amount),
    }


def in_pillow(pixels: np.ndarray, name: str, amount: float, method: str, fill: int) -> np.ndarray:
    image = Image.fromarray(pixels)
    options: Any = {"resample": Image.Resampling[method], "fillcolor": (fill,) * len(image.mode)}
    if matrix := _matrices(amount).get(name):
        return np.asarray(image.transform(image.size, Image.Transform.AFFINE, matrix, **options))
    if hasattr(ImageEnhance, name):
        return np.asarray(getattr(ImageEnhance, name)(image).enhance(amount))
    others = {
        "Rotate": lambda: image.rotate(amount, **options),
        "AutoContrast": lambda: ImageOps.autocontrast(image),
        "Equalize": lambda: ImageOps.equalize(image),
        "Invert": lambda: ImageOps.invert(image),
        "Posterize": lambda: ImageOps.posterize(image, int(amount)) if amount else image.point(lambda _: 0),
        "Solarize": lambda: ImageOps.solarize(image, math.ceil(amount)),
        "SolarizeAdd": lambda: image.point(lambda level: level + int(amount) * (level < 128)),
        "Blur": lambda: image.filter(ImageFilter.GaussianBlur(amount)),
        "Identity": lambda: image,
    }
    return np.asarray(others[name]())


def in_big_vision(pixels: np.ndarray, name: str, amount: float, method: str, fill: int) -> np.ndarray:
    """What it shares with Pillow by definition is left to Pillow. Its cutout is at the corner here."""
    tf, (height, width, _) = import_tensorflow(), pixels.shape
    cos, sin, x, y = math.cos(math.radians(amount)), math.sin(math.radians(amount)), width - 1, height - 1
    turn = cos, -sin, (x - cos * x + sin * y) / 2, sin, cos, (y - sin * x - cos * y) / 2
    if matrix := (_matrices(amount) | {"Rotate": turn}).get(name):
        options = {"output_shape": (height, width), "fill_value": fill, "interpolation": "NEAREST"}
        transforms = np.array([[*matrix, 0, 0]], np.float32)
        return tf.raw_ops.ImageProjectiveTransformV3(images=pixels[None], transforms=transforms, **options)[0]
    if name == "Cutout":
        return np.where((np.indices((height, width, 1)) < amount / 2).all(axis=0), fill, pixels)
    if name not in ("Color", "Contrast", "Sharpness"):
        return in_pillow(pixels, name, amount, method, fill)
    base = np.asarray(tf.image.rgb_to_grayscale(pixels), np.float32)
    if name == "Contrast":
        base[:] = min(np.bincount(base.astype(int).ravel(), minlength=256).mean() // 1, 255)
    if name == "Sharpness":
        kernel = np.tile(np.pad([[5.0]], 1, constant_values=1)[..., None, None] / 13, (1, 1, 3, 1)).astype(
            "f4"
        )
        base = pixels.astype(np.float32)
        base[1:-1, 1:-1] = tf.nn.depthwise_conv2d(base[None], kernel, (1, 1, 1, 1), "VALID")[0] // 1
    return (base + amount * (pixels - base)).clip(0, 255).astype(np.uint8)
