"""Every transform in plain NumPy: one step at a time, on one image at a time, in float64.

It shares only the random numbers with the library: `Rng`, the edit tables of the policies and of blur, and
mixup's shares. Each step is the function here that has its class's name, and is one of three sorts:

- A geometric step takes one image's size, and returns the function that moves each of its layers.
- A colour step takes one image, and returns the new image.
- Any other step takes the `Batch`, and returns the new one.
"""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp  # only for its rules about dtypes
import numpy as np
from scipy.special import erfinv

from input_pipeline.transforms.edits import Edit
from input_pipeline.transforms.rng import Rng

UNLABELLED = 255
LUMA, PILLOW_LUMA = np.array([0.2989, 0.587, 0.114]), np.array([0.299, 0.587, 0.114])
CHOICES = 1024  # An amount from a range is one of this many.
TICKETS = 1 << 23  # The branches of a choice share this many.
FIXED_POINT = 1 << 16
MOVES = {Edit.MOVE_NEAREST: "nearest", Edit.MOVE_BILINEAR: "bilinear", Edit.MOVE_BICUBIC: "bicubic"}

STEPS = {}  # For each step's class name, a function of (call, batch) that returns the new batch.
PER_VIEW = set()  # The steps that change only images. After `views`, they are applied to each view.


class Refused(Exception):
    """The library must refuse this chain."""


def need(condition):
    if not condition:
        raise Refused


class Scale(NamedTuple):
    """The values of black and white in a field of pixels."""

    black: float = 0
    white: float = 255
    is_standard: bool = True  # False after normalize, and where the source gave no range.

    @property
    def level(self):
        return (self.white - self.black) / 255


@dataclasses.dataclass(frozen=True)
class Batch:
    """The real rows of a batch, and what is known about their fields.

    Attributes:
        examples: A dict of fields for each real row. Text is a `str`, and all else is an array.
        keys: The random keys of all rows. Those beyond `examples` belong to padding.
        roles: The role of each field that follows the geometry, "image" itself included.
        scales: The `Scale` of each field of pixels. A value map has none.
        every_label: All of the source's class numbers, or None if its labels are not classes.
        has_unmovable_field: Whether a field without a role looks spatial, which rules out moving pixels.
        views: The names of the views that have replaced "image".
    """

    examples: list
    keys: np.ndarray
    roles: dict
    scales: dict
    every_label: np.ndarray | None = None
    has_unmovable_field: bool = False
    views: tuple = ()

    def __contains__(self, name):
        return name in self.examples[0]

    def __getitem__(self, name):
        need(name in self)
        return [example[name] for example in self.examples]

    def with_fields(self, **columns):
        """Returns a batch in which these fields have these values, one for each example."""
        examples = [
            example | {name: np.asarray(column[row]) for name, column in columns.items()}
            for row, example in enumerate(self.examples)
        ]
        return self.replace(examples=examples)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def arrays(self):
        """Returns the real rows of the batch that a loader gives, which holds no text."""
        names = [name for name, value in self.examples[0].items() if not isinstance(value, str)]
        need(all(len({value.shape for value in self[name]}) == 1 for name in names))
        return {name: np.stack(self[name]) for name in names}


class Call(NamedTuple):
    """A step in its chain, with the string that keys its draws."""

    step: object
    identity: str
    begun: object = None  # A shorter form of the step, which the batch has been through already.

    def rngs(self, batch):
        """Returns an `Rng` of one row for each example."""
        return [Rng(batch.keys[row : row + 1], self.identity) for row in range(len(batch.examples))]


def apply(transform, batch, *, done=None, scope=""):
    """Returns the batch after the transform, or raises Refused.

    `done` is the start of the transform, if the batch has been through that already. Its last step may be a
    `rand_augment` with fewer operations, or a `views` with shorter chains.
    """
    occurrences = collections.Counter()
    for step, begun in itertools.zip_longest(transform.steps, done.steps if done else ()):
        name = f"{step.kind}/{occurrences[step.kind]}"
        occurrences[step.kind] += 1
        if step is begun:
            continue
        function = STEPS[type(step).__name__]
        if batch.views and changes_only_images(step):
            for view in batch.views:
                results = [
                    function(Call(step, f"{scope}{view}/{n}/{name}", begun), one_view(batch, view, n))
                    for n in range(len(batch[view][0]))
                ]
                batch = with_views(batch, view, results)
        else:
            batch = function(Call(step, scope + name, begun), batch)
    return batch


# Small helpers.


def integer(rng, purpose, below):
    return int(rng.integers(purpose, below)[0])


def normal(rng, shape):
    return 2**0.5 * erfinv(2 * rng.uniform("noise", shape)[0].astype(float) - 1)


def height_and_width(size):
    return size if isinstance(size, tuple) else (size, size)


def rounded(values, like):
    """Returns computed pixels as the nearest uint8 if `like` is uint8, and otherwise as float32."""
    if like.dtype == np.uint8:
        return np.floor(values + 0.5).clip(0, 255).astype(np.uint8)
    return values.astype(np.float32)


def truncated(values, like):
    """Is like `rounded`, but rounds down as Pillow does. The slack keeps a whole level whole."""
    return rounded(values - 0.5 + 1e-6 if like.dtype == np.uint8 else values, like)


def to_levels(image, scale):
    """Returns the pixels on 0 to 255, as uint8 if they are uint8 and otherwise as float32."""
    need(scale.is_standard)
    return rounded((image.astype(float) - scale.black) / scale.level, image)


def from_levels(levels, scale):
    return rounded(levels.astype(float) * scale.level + scale.black, levels)


def box(image, row, column, height, width):
    """Returns an (H, W, 1) mask of the box that is centred on a pixel. It may hang over the edge."""
    mask = np.zeros((*image.shape[:2], 1), bool)
    top, left = row - height // 2, column - width // 2
    mask[max(top, 0) : top + height, max(left, 0) : left + width] = True
    return mask


def random_box(rng, image, height, width):
    row, column = integer(rng, "row", image.shape[0]), integer(rng, "column", image.shape[1])
    return box(image, row, column, height, width)


def filled(image, mask, value):
    return np.where(mask, value, image).astype(image.dtype)


# Moving pixels.


class Layer(NamedTuple):
    """An image, a paired image or a label map. Its methods take lengths in the pixels of "image"."""

    values: np.ndarray
    is_label_map: bool
    multiple: int  # It is this many times as high and as wide as "image".

    def cropped(self, top, left, height, width):
        """Returns the layer within a box, which may reach outside it."""
        top, left, height, width = (self.multiple * length for length in (top, left, height, width))
        rows, columns = np.indices((height, width))
        return self._replace(values=self.pixels_at(top + rows, left + columns))

    def pixels_at(self, rows, columns, gap=0):
        height, width = self.values.shape[:2]
        found = self.values[rows.clip(0, height - 1), columns.clip(0, width - 1)]
        found[self.is_outside(rows, columns)] = UNLABELLED if self.is_label_map else gap
        return found

    def is_outside(self, y, x):
        return (y < 0) | (y >= self.values.shape[0]) | (x < 0) | (x >= self.values.shape[1])

    def resized(self, size, method, antialias):
        old_height, old_width = self.values.shape[:2]
        height, width = (self.multiple * side for side in size)
        if self.is_label_map or method == "nearest":
            rows, columns = np.indices((height, width))
            return self.pixels_at(
                (2 * rows + 1) * old_height // (2 * height), (2 * columns + 1) * old_width // (2 * width)
            )
        axes = [(1, width), (0, height)]
        if old_height - height > max(2 * (old_width - width), 0):
            axes.reverse()
        values = self.values.astype(float)
        for axis, side in axes:
            weights = resize_weights(values.shape[axis], side, method, antialias)
            values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
            if self.values.dtype.kind in "iu":  # Bicubic overshoots at sharp edges.
                values = values.clip(np.iinfo(self.values.dtype).min, np.iinfo(self.values.dtype).max)
        return rounded(values, self.values)

    def sampled(self, y, x, method, gap=0):
        """Returns the values at these places, in its own pixels. Pixels' centres lie at halves."""
        if self.is_label_map or method == "nearest":
            return self.pixels_at(np.floor(y).astype(int), np.floor(x).astype(int), gap)
        total = 0
        for rows, row_weights in taps(y, self.values.shape[0], method):
            for columns, column_weights in taps(x, self.values.shape[1], method):
                total += (row_weights * column_weights)[..., None] * self.values[rows, columns].astype(float)
        total[self.is_outside(y, x)] = gap
        return truncated(total, self.values)


def resize_weights(old, new, method, antialias):
    """Returns the share of each old pixel in each new one, of shape (new, old)."""
    ratio = old / new
    distance = np.abs((np.arange(new)[:, None] + 0.5) * ratio - (np.arange(old) + 0.5))
    if method == "area":
        weights = ((ratio + 1) / 2 - distance).clip(0, min(ratio, 1))
    elif method == "bicubic":
        t = np.minimum(distance / max(ratio, 1), 2)
        weights = np.where(t < 1, 1.5 * t**3 - 2.5 * t**2 + 1, -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2)
    else:
        weights = np.maximum(1 - distance / (max(ratio, 1) if antialias else 1), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def taps(places, side, method):
    """Returns the neighbours of each place along one axis, with the weights of Pillow's `transform`."""
    before, t = np.divmod(places - 0.5, 1)
    if method == "bilinear":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: -t + 2 * t**2 - t**3, 0: 1 - 2 * t**2 + t**3, 1: t + t**2 - t**3, 2: t**3 - t**2}
    return [((before.astype(int) + n).clip(0, side - 1), weight) for n, weight in weights.items()]


def layers_of(example, roles):
    return {
        name: Layer(example[name], role == "label_map", len(example[name]) // len(example["image"]))
        for name, role in roles.items()
    }


# Geometric steps.


def geometric_step(function):
    def run(call, batch):
        need("image" in batch and not batch.has_unmovable_field)
        examples = []
        for example, rng in zip(batch.examples, call.rngs(batch), strict=True):
            move = function(call.step, rng, *example["image"].shape[:2])
            layers = layers_of(example, batch.roles)
            examples.append(example | {name: move(layer) for name, layer in layers.items()})
        return batch.replace(examples=examples)

    STEPS[function.__name__] = run
    PER_VIEW.add(function.__name__)
    return function


@geometric_step
def random_crop(step, rng, height, width):
    def start(purpose, old, new):
        spare = old + 2 * step.pad - new
        need(spare >= 0 or step.pad_if_needed)
        return min(spare, 0) + integer(rng, purpose, abs(spare) + 1) - step.pad

    size = height_and_width(step.size)
    top, left = start("top", height, size[0]), start("left", width, size[1])
    return lambda layer: layer.cropped(top, left, *size).values


@geometric_step
def center_crop(step, rng, height, width):
    size = height_and_width(step.size)
    need(step.pad_if_needed or (size[0] <= height and size[1] <= width))
    return lambda layer: layer.cropped((height - size[0]) // 2, (width - size[1]) // 2, *size).values


@geometric_step
def random_flip(step, rng, height, width):
    return lambda layer: layer.values[:, ::-1] if integer(rng, "flip", 2) else layer.values


@geometric_step
def alternating_flip(step, rng, height, width):
    return lambda layer: layer.values[:, ::-1] if rng.alternating("flip")[0] else layer.values


@geometric_step
def random_vertical_flip(step, rng, height, width):
    return lambda layer: layer.values[::-1] if integer(rng, "flip", 2) else layer.values


def new_size(step, height, width):
    if step.size is not None:
        return height_and_width(step.size)
    return [side * step.short_side // min(height, width) for side in (height, width)]


@geometric_step
def resize(step, rng, height, width):
    return lambda layer: layer.resized(new_size(step, height, width), step.method, step.antialias)


@geometric_step
def exact_resize(step, rng, height, width):
    def move(layer):
        if not layer.is_label_map:
            layer = layer._replace(values=layer.values.astype(np.float32))
        return layer.resized(new_size(step, height, width), "bilinear", antialias=False)

    return move


@geometric_step
def resize_to_fill(step, rng, height, width):
    size = height_and_width(step.size)
    rows = np.clip(width * size[0] // size[1], 1, height)
    columns = np.clip(height * size[1] // size[0], 1, width)
    top, left = (height - rows) // 2, (width - columns) // 2
    return lambda layer: layer.cropped(top, left, rows, columns).resized(size, "bilinear", antialias=True)


@geometric_step
def random_resized_crop(step, rng, height, width):
    # The box is worked out in float32, which decides how its sides round.
    areas = np.linspace(*step.scale, CHOICES)[rng.integers("area", CHOICES, (10,))[0]]
    aspects = np.geomspace(*step.ratio, CHOICES)[rng.integers("aspect", CHOICES, (10,))[0]]
    for area, aspect in zip(areas, aspects, strict=True):
        side = np.float32(np.sqrt(area)) * np.float32(np.sqrt(height * width))
        rows = round(np.float32(1 / np.sqrt(aspect)) * side)
        columns = round(np.float32(np.sqrt(aspect)) * side)
        if 1 <= rows <= height and 1 <= columns <= width:
            break
    else:
        rows = np.clip(round(width / step.ratio[0]), 1, height)
        columns = np.clip(round(height * step.ratio[1]), 1, width)
    top, left = integer(rng, "top", height - rows + 1), integer(rng, "left", width - columns + 1)
    size = height_and_width(step.size)
    return lambda layer: layer.cropped(top, left, rows, columns).resized(size, step.method, step.antialias)


@geometric_step
def random_scale(step, rng, height, width):
    factor = np.linspace(step.low, step.high, CHOICES, dtype=np.float32)[integer(rng, "factor", CHOICES)]
    unit = step.short_side / min(height, width) if step.short_side else 1
    size = [max(round(np.float32(side * unit) * factor), 1) for side in (height, width)]
    return lambda layer: layer.resized(size, step.method, step.antialias)


def fitted(size, height, width, factor=1):
    fit = min(size[0] / height, size[1] / width)
    return [max(round(np.float32(side * fit) * np.float32(factor)), 1) for side in (height, width)]


def resized_and_cropped(step, new, top, left, size):
    def move(layer):
        resized = layer._replace(values=layer.resized(new, step.method, step.antialias))
        return resized.cropped(top, left, *size).values

    return move


@geometric_step
def resize_with_pad(step, rng, height, width):
    size = height_and_width(step.size)
    new = fitted(size, height, width)
    top, left = (-((side - own) // 2) * step.centered for side, own in zip(size, new, strict=True))
    return resized_and_cropped(step, new, top, left, size)


@geometric_step
def large_scale_jitter(step, rng, height, width):
    factor = np.linspace(*step.scale, CHOICES, dtype=np.float32)[integer(rng, "factor", CHOICES)]
    new, size = (
        fitted(height_and_width(step.size), height, width, factor),
        height_and_width(step.size),
    )
    top, left = (
        integer(rng, name, max(own - side, 0) + 1)
        for name, own, side in zip(("top", "left"), new, size, strict=True)
    )
    return resized_and_cropped(step, new, top, left, size)


@geometric_step
def random_rotate(step, rng, height, width):
    degrees = np.linspace(-step.degrees, step.degrees, CHOICES)[rng.integers("edit", CHOICES, (1,)).item()]
    cos, sin = (round(f(np.radians(degrees)) * FIXED_POINT) / FIXED_POINT for f in (np.cos, np.sin))

    def move(layer):
        middle_y, middle_x = (side / 2 for side in layer.values.shape[:2])
        rows, columns = np.indices(layer.values.shape[:2])
        y, x = rows + 0.5 - middle_y, columns + 0.5 - middle_x
        return layer.sampled(middle_y + sin * x + cos * y, middle_x + cos * x - sin * y, "bilinear")

    return move


@geometric_step
def random_quarter_turn(step, rng, height, width):
    need(height == width)
    return lambda layer: np.rot90(layer.values, rng.integers("edit", 4, (1,)).item())


# Colour steps.


def colour_step(function):
    def run(call, batch):
        pairs = zip(call.rngs(batch), batch["image"], strict=True)
        return batch.with_fields(image=[function(call.step, *pair, batch.scales["image"]) for pair in pairs])

    STEPS[function.__name__] = run
    PER_VIEW.add(function.__name__)
    return function


def gray(values, luma=LUMA):
    need(values.shape[-1] in (1, 3))
    return values if values.shape[-1] == 1 else (values * luma).sum(axis=-1, keepdims=True)


@colour_step
def grayscale(step, rng, image, scale):
    if image.shape[-1] == 1:
        return image
    if image.dtype != np.uint8:
        return gray(image.astype(float)).astype(np.float32)
    need(image.shape[-1] == 3)
    # TensorFlow's formula, which is defined in float32.
    red, green, blue = np.moveaxis(image.astype(np.float32) * np.float32(1 / 255) * np.float32(LUMA), -1, 0)
    return ((red + green + blue) * np.float32(255.5)).astype(np.uint8)[..., None]


@colour_step
def color_jitter(step, rng, image, scale):
    def amount(name):
        return getattr(step, name) * (2 * float(rng.uniform(name)[0]) - 1)

    values = to_levels(image, scale).astype(float)
    if step.brightness:
        values = (values + amount("brightness") * values).clip(0, 255)
    if step.contrast:
        values = (values + amount("contrast") * (values - gray(values).mean())).clip(0, 255)
    if step.saturation:
        values = (values + amount("saturation") * (values - gray(values))).clip(0, 255)
    if step.hue and image.shape[-1] != 1:
        need(image.shape[-1] == 3)
        # Rodrigues' rotation about the gray axis.
        angle, axis = 2 * np.pi * amount("hue"), np.full(3, 3**-0.5)
        along = values.mean(axis=-1, keepdims=True)
        turned = np.cos(angle) * (values - along) + np.sin(angle) * np.cross(axis, values)
        values = (along + turned).clip(0, 255)
    return from_levels(rounded(values, image), scale)


@colour_step
def solarize(step, rng, image, scale):
    return from_levels(recoloured(to_levels(image, scale), Edit.SOLARIZE, [step.threshold]), scale)


@colour_step
def gaussian_blur(step, rng, image, scale):
    whole, inner, outer = map(int, step.edits((1, *image.shape), rng)[0, 0, 1:4])
    offsets = np.arange(-whole - 1, whole + 2)
    weights = np.where(np.abs(offsets) <= whole, inner, outer) / 2**24  # Pillow's are integers over 2^24.
    values = image.astype(float)
    for axis in (1, 1, 1, 0, 0, 0):
        places = np.arange(image.shape[axis])
        shifted = [values.take(places + offset, axis, mode="clip") for offset in offsets]
        values = np.tensordot(weights, shifted, 1)
        if image.dtype == np.uint8:  # Pillow rounds after each pass.
            values = np.floor(values + 0.5)
    return rounded(values, image)


@colour_step
def cutout(step, rng, image, scale):
    return filled(image, random_box(rng, image, *height_and_width(step.size)), 0)


@colour_step
def random_erasing(step, rng, image, scale):
    need(not step.noise or jnp.issubdtype(image.dtype, jnp.floating))
    height, width = image.shape[:2]
    areas, ratios = np.linspace(*step.scale, 96)[:, None] * height * width, np.geomspace(*step.ratio, 96)
    heights, widths = np.sqrt(areas * ratios).round(), np.sqrt(areas / ratios).round()
    fitting = np.flatnonzero((heights < height) & (widths < width))
    if not len(fitting) or rng.uniform("erase")[0] >= step.p:
        return image
    drawn = fitting[integer(rng, "size", len(fitting))]
    rows, columns = int(heights.flat[drawn]), int(widths.flat[drawn])
    top, left = integer(rng, "top", height - rows + 1), integer(rng, "left", width - columns + 1)
    mask = box(image, top + rows // 2, left + columns // 2, rows, columns)
    return filled(image, mask, normal(rng, image.shape) if step.noise else 0)


# The other steps.


def batch_step(function):
    STEPS[function.__name__] = function
    return function


PER_VIEW |= {"rand_augment", "trivial_augment", "normalize", "as_tokens"}


@batch_step
def rand_augment(call, batch):
    need(batch["image"][0].shape[-1] in (1, 3) and not batch.has_unmovable_field)
    scale, examples = batch.scales["image"], []
    for example, rng in zip(batch.examples, call.rngs(batch), strict=True):
        example = example | {"image": to_levels(example["image"], scale)}
        if getattr(call.step, "space", None) == "timm":  # Only its moves interpolate.
            images = [name for name, role in batch.roles.items() if role != "label_map"]
            example |= {name: rounded(example[name].astype(float), example[name]) for name in images}
        table = call.step.edits((1, *example["image"].shape), rng)[0].astype(float)
        for edit, *amounts in table[call.begun.num_ops if call.begun else 0 :]:
            if edit in MOVES:
                for name, layer in layers_of(example, batch.roles).items():
                    has_levels = name == "image" or layer.values.dtype == np.uint8
                    example[name] = moved(layer, MOVES[edit], amounts[:6], amounts[6] if has_levels else 0)
            else:
                example["image"] = recoloured(example["image"], Edit(int(edit)), amounts)
        examples.append(example | {"image": from_levels(example["image"], scale)})
    return batch.replace(examples=examples)


STEPS["trivial_augment"] = rand_augment


def moved(layer, method, matrix, gap):
    """Returns the layer after one of a policy's moves, as Pillow's `transform` makes it."""

    def places(across, down, start):
        rows, columns = np.indices(layer.values.shape[:2])
        terms = np.array([across, down, start * layer.multiple + (across + down) / 2])
        if layer.is_label_map or method == "nearest":
            terms = np.floor(terms * FIXED_POINT + 0.5) / FIXED_POINT
        return terms[0] * columns + terms[1] * rows + terms[2]

    return layer.sampled(places(*matrix[3:]), places(*matrix[:3]), method, gap)


def recoloured(levels, edit, amounts):
    """Returns pixels on 0 to 255 after one of a policy's operations that moves nothing."""
    values, amount = levels.astype(float), amounts[0]

    def away_from(base):
        return base + amount * (values - base)

    def pillow_gray():
        return gray(values, PILLOW_LUMA).round() if values.shape[-1] == 3 else values

    match edit:
        case Edit.NOTHING:
            return levels
        case Edit.AUTO_CONTRAST:
            new = np.dstack([stretched(channel) for channel in np.moveaxis(values, -1, 0)])
        case Edit.EQUALIZE:
            new = np.dstack([equalized(channel) for channel in np.moveaxis(values, -1, 0)])
        case Edit.POSTERIZE:
            new = values // amount * amount
        case Edit.SOLARIZE:
            new = np.where(values < amount, values, 255 - values)
        case Edit.SOLARIZE_ADD:
            new = np.where(values < 128, values + amount, values)
        case Edit.SCALE_ABOUT:
            new = away_from(amounts[1])
        case Edit.CONTRAST:
            new = away_from(np.floor(pillow_gray().mean() + 0.5))
        case Edit.COLOR:
            new = away_from(pillow_gray())
        case Edit.SHARPNESS:
            new = away_from(smoothed(values))
        case Edit.FILL:
            new = filled(values, box(values, *map(int, amounts[:4])), amounts[4])
    return truncated(new.clip(0, 255), levels)


def stretched(channel):
    low, high = channel.min(), channel.max()
    return (channel - low) * 255 / (high - low) if high > low else channel


def equalized(channel):
    levels = channel.round().clip(0, 255).astype(int)
    counts = np.bincount(levels.ravel())
    per_level = (levels.size - counts[-1]) // 255
    darker = counts.cumsum() - counts
    return (darker[levels] + per_level // 2) // per_level if per_level else channel


def smoothed(values):
    """Returns the image after Pillow's SMOOTH filter, which leaves the border as it is."""
    smooth = values.copy()
    for y, x in itertools.product(range(1, values.shape[0] - 1), range(1, values.shape[1] - 1)):
        around = values[y - 1 : y + 2, x - 1 : x + 2].sum(axis=(0, 1))
        smooth[y, x] = ((around + 4 * values[y, x]) / 13).round()
    return smooth


def scaled(batch, convert, new_scale):
    """Converts the image, and each paired image that has a scale, from float64 on 0 to 255."""
    need("image" in batch)
    names = batch.roles.keys() & batch.scales.keys()
    columns = {
        name: [convert(to_levels(image, batch.scales[name]).astype(float)) for image in batch[name]]
        for name in names
    }
    return batch.with_fields(**columns).replace(scales=batch.scales | dict.fromkeys(names, new_scale))


@batch_step
def normalize(call, batch):
    mean, std = np.array(call.step.mean), np.array(call.step.std)

    def convert(levels):
        need({mean.size, std.size} <= {1, levels.shape[-1]})
        return ((levels / 255 - mean) / std).astype(call.step.dtype)

    black = float((-mean / std).min())
    return scaled(batch, convert, Scale(black, black + 1 / float(std.min()), is_standard=False))


@batch_step
def as_tokens(call, batch):
    return scaled(batch, lambda levels: levels.astype(np.int32), Scale())


@batch_step
def colorize(call, batch):
    images = batch["image"]
    need(images[0].shape[-1] == 1 and batch.scales["image"].black >= 0)
    colors = [integer(rng, "color", 7) for rng in call.rngs(batch)]
    unlit = [[not (color + 1) >> bit & 1 for bit in range(3)] for color in colors]
    painted = [filled(image, channels, 0) for image, channels in zip(images, unlit, strict=True)]
    return batch.with_fields(image=painted, color=np.int32(colors))


@batch_step
def add_noise(call, batch):
    noisy = [
        image.astype(float) + call.step.stddev * normal(rng, image.shape)
        for image, rng in zip(batch["image"], call.rngs(batch), strict=True)
    ]
    scales = batch.scales | {"noisy": batch.scales["image"]}
    return batch.with_fields(noisy=np.float32(noisy)).replace(scales=scales)


@batch_step
def diffuse(call, batch):
    count, images, rngs = call.step.timesteps, batch["image"], call.rngs(batch)
    if call.step.schedule == "linear":
        betas = np.linspace(0.1, 20, count) / count
    else:
        curve = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = 1 - curve[1:] / curve[:-1]
    signal_shares = np.cumprod(1 - np.minimum(betas, 0.999))
    times = [integer(rng, "t", count) for rng in rngs]
    noises = [normal(rng, images[0].shape) for rng in rngs]
    noisy = [
        np.sqrt(share) * image.astype(float) + np.sqrt(1 - share) * noise
        for share, image, noise in zip(signal_shares[times], images, noises, strict=True)
    ]
    batch = batch.with_fields(t=np.int32(times), noise=np.float32(noises), noisy=np.float32(noisy))
    return batch.replace(scales=batch.scales | {"noisy": batch.scales["image"]})


# Labels.


def need_classes(batch, count):
    if batch.every_label is not None:
        found = set(batch.every_label.tolist())
        need(min(found) >= -1 and max(found) < count and found != {-1, 1})


@batch_step
def one_hot(call, batch):
    labels = np.stack(batch["label"])
    need(labels.dtype.kind != "f")
    need_classes(batch, call.step.num_classes)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return batch.with_fields(label=np.float32(labels[..., None] == np.arange(call.step.num_classes)))


def mixed(call, batch, mix):
    """Mixes each example with its partner in the reversed batch, unless that is padding.

    `mix` takes (rng, image, partner's image, share to keep), and returns the image and the share kept.
    """
    images, labels = batch["image"], batch["label"]
    need(len(batch.roles) == 1 and labels[0].ndim == 1)
    if labels[0].size == 1 and labels[0].dtype.kind in "iu":
        need_classes(batch, 2)
    new_images, new_labels = [], []
    for row, rng in enumerate(call.rngs(batch)):
        partner, share = len(batch.keys) - 1 - row, float(call.step.shares_kept(rng)[0])
        if partner >= len(images):
            partner, share = row, 1.0
        image, share = mix(rng, images[row], images[partner], share)
        new_images.append(image)
        new_labels.append(share * labels[row] + (1 - share) * labels[partner])
    return batch.with_fields(image=new_images, label=np.float32(new_labels))


@batch_step
def mixup(call, batch):
    def mix(rng, ours, theirs, share):
        dtype = ours.dtype if jnp.issubdtype(ours.dtype, jnp.floating) else np.float32
        return (share * ours.astype(float) + (1 - share) * theirs.astype(float)).astype(dtype), share

    return mixed(call, batch, mix)


@batch_step
def cutmix(call, batch):
    def mix(rng, ours, theirs, share):
        sides = [round(np.sqrt(1 - np.float32(share)) * np.float32(side)) for side in ours.shape[:2]]
        mask = random_box(rng, ours, *sides)
        return np.where(mask, theirs, ours), 1 - mask.mean()

    return mixed(call, batch, mix)


# A user's functions.


def numbers_of(example):
    return {name: value for name, value in example.items() if not isinstance(value, str)}


def with_results(batch, results):
    """Returns the batch with the fields that a function gave. The text and "id" always stay."""
    examples = []
    for example, result in zip(batch.examples, results, strict=True):
        kept = {name: value for name, value in example.items() if name == "id" or isinstance(value, str)}
        examples.append(kept | {name: np.asarray(value) for name, value in numbers_of(result).items()})
    return batch.replace(examples=examples)


@batch_step
def map_examples(call, batch):
    pairs = zip(batch.examples, call.rngs(batch), strict=True)
    return with_results(batch, [call.step.fn(numbers_of(each), rng.example_keys()[0]) for each, rng in pairs])


@batch_step
def map_batch(call, batch):
    """The function gets only the real rows, so it must treat each row by itself."""
    result = call.step.fn(batch.arrays(), Rng(batch.keys, call.identity).batch_key())
    columns = {name: np.asarray(values) for name, values in result.items()}
    rows = range(len(batch.examples))
    return with_results(batch, [{name: values[row] for name, values in columns.items()} for row in rows])


@batch_step
def map_numpy(call, batch):
    results = []
    for example, rng in zip(batch.examples, call.rngs(batch), strict=True):
        copies = {name: value.copy() for name, value in numbers_of(example).items()}
        results.append(call.step.fn(example | copies, np.random.default_rng(rng.seeds()[0])))
    return with_results(batch, results)


# Choices.


def steps_within(step):
    """Yields the step, or if it holds transforms, all of their steps."""
    if step.kind not in ("maybe", "OneOf", "Views"):
        yield step
        return
    for transform in [step.transform] if step.kind == "maybe" else step.transforms:
        for inner in transform.steps:
            yield from steps_within(inner)


def changes_only_images(step):
    return step.kind != "Views" and all(each.kind in PER_VIEW for each in steps_within(step))


def draws_once_a_batch(step):
    return type(step).__name__ == "map_batch" or (step.kind in ("mixup", "cutmix") and not step.per_example)


@batch_step
def maybe(call, batch):
    changed = apply(call.step.transform, batch, scope=f"{call.identity}/0/")
    return chosen(call, [changed, batch], [call.step.p, 1 - call.step.p])


@batch_step
def OneOf(call, batch):
    options = [
        apply(transform, batch, scope=f"{call.identity}/{number}/")
        for number, transform in enumerate(call.step.transforms)
    ]
    return chosen(call, options, call.step.weights or [1] * len(options))


def chosen(call, options, weights):
    """Returns a batch that takes each example from the option that it drew."""
    first = options[0]
    need(all(each.examples[0].keys() == first.examples[0].keys() for each in options))
    need(all(each.scales == first.scales for each in options))
    ends = np.round(np.cumsum(weights) / sum(weights) * TICKETS)
    whole_batch = any(map(draws_once_a_batch, steps_within(call.step)))
    tickets = Rng(first.keys, call.identity).integers("branch", TICKETS, whole_batch=whole_batch)
    drawn = [options[np.count_nonzero(ticket >= ends)] for ticket in tickets[: len(first.examples)]]
    columns = {}
    for name in numbers_of(first.examples[0]):
        samples = [each[name][0] for each in options]
        shape, dtype = max(each.shape for each in samples), jnp.result_type(*(each.dtype for each in samples))
        gray_shape = (*shape[:-1], 1) if name == "image" else shape  # Gray fills every channel.
        need(all(each.shape in (shape, gray_shape) for each in samples))
        columns[name] = [np.broadcast_to(each[name][n], shape).astype(dtype) for n, each in enumerate(drawn)]
    return first.with_fields(**columns)


# Views.


@batch_step
def Views(call, batch):
    step, made = call.step, batch
    need(call.begun or "image" in batch)
    for place, (view, transform) in enumerate(zip(step.names, step.transforms, strict=True)):
        done = call.begun.transforms[place] if call.begun else None
        results = []
        for number in range(step.counts[place]):
            start = one_view(batch, view, number) if call.begun else batch
            results.append(apply(transform, start, done=done, scope=f"{call.identity}/{view}/{number}/"))
        made = with_views(made, view, results)
    examples = [{k: v for k, v in example.items() if k not in batch.roles} for example in made.examples]
    return made.replace(examples=examples, views=step.names)


def name_in_batch(view, field):
    return view if field == "image" else f"{view}/{field}"


def one_view(batch, view, number):
    """Returns the batch with one view's fields under their plain names."""
    fields = ["image"] + [name.split("/")[1] for name in batch.examples[0] if name.startswith(f"{view}/")]
    names = {field: name_in_batch(view, field) for field in fields}
    columns = {field: [views[number] for views in batch[name]] for field, name in names.items()}
    scales = {field: batch.scales[name] for field, name in names.items() if name in batch.scales}
    return batch.with_fields(**columns).replace(scales=batch.scales | scales, views=())


def with_views(batch, view, results):
    """Returns the batch with a view's own fields: those that have a role, and those that its steps added."""
    arrays = [result.arrays() for result in results]
    names = {
        field: name_in_batch(view, field) for field in arrays[0] if field in batch.roles or field not in batch
    }
    columns = {name: np.stack([each[field] for each in arrays], axis=1) for field, name in names.items()}
    scales = {name: results[0].scales[field] for field, name in names.items() if field in results[0].scales}
    return batch.with_fields(**columns).replace(scales=batch.scales | scales)
