"""Defines a plain convolutional classifier, small enough to train on a CPU."""

from collections.abc import Sequence

import jax
from flax import nnx

from .layers import max_pool


class ConvNet(nnx.Module):
    """A plain convolutional classifier, small enough to train on a CPU.

    It applies 3 x 3 convolutions with batch norm and ReLU, then a mean over space and a linear head.
    `model(images)` returns logits of shape `(B, num_classes)`, and `model.features(images)` returns the input
    of the head.

    Args:
        input_shape: The `(H, W, C)` of one image.
        num_classes: The number of logits.
        widths: The channels of each convolution.
        strides: The factor by which each convolution shrinks the image. Give one for each width.
        max_pool: Whether to shrink by max pooling instead of by strided convolution.
        rngs: The random keys for the initial weights.
    """

    input_form = "image"  # The form in which a Long Range Arena task gives it examples.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        widths: Sequence[int],
        strides: Sequence[int],
        max_pool: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        if len(widths) != len(strides):
            raise ValueError(f"Give one stride for each width, not widths={widths} and strides={strides}.")
        inputs = (input_shape[-1], *widths[:-1])
        sizes = zip(inputs, widths, strides, strict=True)
        self.layers = nnx.List([_Layer(*size, pools=max_pool, rngs=rngs) for size in sizes])
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        x = images
        for layer in self.layers:
            x = layer(x)
        return x.mean(axis=(1, 2))

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        return self.head(self.features(images))


class _Layer(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, *, pools: bool, rngs: nnx.Rngs) -> None:
        self.pool = stride if pools else 1
        self.conv = nnx.Conv(inputs, width, (3, 3), stride // self.pool, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        # Pooling first leaves batch norm a quarter of the work.
        return nnx.relu(self.norm(max_pool(self.conv(x), self.pool)))
