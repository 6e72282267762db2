"""Defines a U-Net that gives each pixel a class (Ronneberger et al. 2015), and a detector built on it."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from .layers import fold, unfold


class Segmenter(nnx.Module):
    """A U-Net for semantic segmentation (Ronneberger et al. 2015).

    It applies convolutions with batch norm at each resolution, and adds skip connections between the downward
    and upward paths. `model(images)` takes images of any size, and returns logits of shape
    `(B, H, W, num_classes)`.

    Args:
        input_shape: The `(H, W, C)` of one image. Only `C` is used.
        num_classes: The number of logits for each pixel.
        widths: The channels at each resolution. Each resolution has half the height and width of the one
            before.
        blocks: The number of convolutions after each downsampling. The first resolution and the upward path
            have one fewer, but at least one.
        patch: The side of the squares of pixels that the first layer treats as one position.
        rngs: The random keys for the initial weights.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        widths: Sequence[int],
        blocks: int = 2,
        patch: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        self.patch = patch
        steps = list(itertools.pairwise(widths))

        def stage(inputs: int, width: int, count: int, kernel: int) -> nnx.Sequential:
            rest = (_Layer(width, width, 3, rngs) for _ in range(count - 1))
            return nnx.Sequential(_Layer(inputs, width, kernel, rngs), *rest)

        self.stem = stage(input_shape[-1] * patch**2, widths[0], blocks - 1, 3)
        self.down = nnx.List([stage(4 * outer, inner, blocks, 1) for outer, inner in steps])
        self.grow = nnx.List([nnx.Linear(inner, 4 * outer, rngs=rngs) for outer, inner in steps])
        self.up = nnx.List([stage(outer, outer, blocks - 1, 3) for outer, _ in steps])
        self.head = nnx.Linear(widths[0], num_classes * patch**2, rngs=rngs)

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        """Returns logits of shape (B, H, W, classes)."""
        return unfold(self.head(self.features(images)), self.patch)[:, : images.shape[1], : images.shape[2]]

    def features(self, images: jax.Array) -> jax.Array:
        """Returns the features of each square of `patch` pixels."""
        x = self.stem(fold(images, self.patch))
        skips = []
        for stage in self.down:
            skips.append(x)
            x = stage(fold(x, 2))
        for level, skip in reversed(list(enumerate(skips))):
            x = self.up[level](skip + unfold(self.grow[level](x), 2)[:, : skip.shape[1], : skip.shape[2]])
        return x


class Detector(Segmenter):
    """An anchor-free object detector, which finds each object by its centre (Zhou et al. 2019).

    It is a `Segmenter` that works at a quarter of the image's resolution. `model(images)` takes images of any
    size, and returns an array of shape `(B, ceil(H / 4), ceil(W / 4), num_classes + 4)`. Each cell has a
    score for each class and a log distance to each edge of a box, as `train.tasks.Detection` describes.

    Args:
        input_shape: The `(H, W, C)` of one image. Only `C` is used.
        num_classes: The number of object classes.
        widths: The channels at each resolution, starting at a quarter of the image's.
        blocks: The number of convolutions after each downsampling, as in `Segmenter`.
        rngs: The random keys for the initial weights.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        widths: Sequence[int],
        blocks: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(input_shape, num_classes, widths=widths, blocks=blocks, patch=4, rngs=rngs)
        self.head = nnx.Linear(
            widths[0], num_classes + 4, kernel_init=nnx.initializers.normal(0.01), rngs=rngs
        )

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        """Returns (B, H / 4, W / 4, classes + 4): a logit for each class, and a log distance to each edge."""
        return self.head(self.features(images))


class _Layer(nnx.Module):
    def __init__(self, inputs: int, width: int, kernel: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, width, (kernel, kernel), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))
