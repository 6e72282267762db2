"""Defines residual networks (He et al. 2016), with the stride on the 3 x 3 convolution."""

from collections.abc import Sequence

import jax
from flax import nnx

# For each depth, the number of blocks in each stage, and whether they are bottlenecks.
_LAYOUTS = {
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
}


class ResNet(nnx.Module):
    """A residual network classifier (He et al. 2016), with the layout that timm and torchvision use.

    `model(images)` returns logits of shape `(B, num_classes)`, and `model.features(images)` returns the input
    of the head.

    Args:
        input_shape: The `(H, W, C)` of one image.
        num_classes: The number of logits.
        depth: The number of layers: 18, 34, 50 or 101.
        width: The channels of the first stage.
        small_stem: Whether to start with one 3 x 3 convolution at full resolution, which suits images of
            about 32 pixels. The standard stem shrinks the image by a factor of 4.
        rngs: The random keys for the initial weights.
    """

    input_form = "image"  # The form in which a Long Range Arena task gives it examples.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        depth: int = 18,
        width: int = 64,
        small_stem: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if depth not in _LAYOUTS:
            raise ValueError(f"A ResNet's depth is one of {list(_LAYOUTS)}, not {depth}.")
        counts, bottleneck = _LAYOUTS[depth]
        self.counts, self.small_stem = counts, small_stem
        kernel, stride = (3, 1) if small_stem else (7, 2)
        self.stem = _ConvNorm(input_shape[-1], width, kernel, stride, rngs=rngs)
        blocks, channels = [], width
        for stage, count in enumerate(counts):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(_Block(channels, width * 2**stage, stride, bottleneck, rngs=rngs))
                channels = blocks[-1].outputs
        self.blocks = nnx.List(blocks)
        self.head = nnx.Linear(channels, num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(images))
        if not self.small_stem:
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x.mean(axis=(1, 2))

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        return self.head(self.features(images))


class _ConvNorm(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, scale: float = 1, rngs: nnx.Rngs
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (kernel, kernel),
            stride,
            padding=kernel // 2,
            use_bias=False,
            kernel_init=nnx.initializers.he_normal(),
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(
            outputs, momentum=0.9, scale_init=nnx.initializers.constant(scale), rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class _Block(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, *, rngs: nnx.Rngs) -> None:
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            first = [_ConvNorm(inputs, width, 1, rngs=rngs), _ConvNorm(width, width, 3, stride, rngs=rngs)]
        else:
            first = [_ConvNorm(inputs, width, 3, stride, rngs=rngs)]
        # A last scale of zero starts each block as the identity, which steadies early training.
        last = _ConvNorm(width, self.outputs, 1 if bottleneck else 3, scale=0, rngs=rngs)
        self.layers = nnx.List([*first, last])
        changes_shape = stride > 1 or inputs != self.outputs
        self.shortcut = _ConvNorm(inputs, self.outputs, 1, stride, rngs=rngs) if changes_shape else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))
