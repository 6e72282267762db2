"""Defines the convolutional net of Jordan 2024, which learns small images in a few epochs."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .layers import max_pool

# This fraction of the mean variance is added to each, so that a direction of pure noise is not amplified.
_WHITENING_FLOOR = 5e-4


class Airbench(nnx.Module):
    """The convolutional classifier of Jordan 2024 ("airbench"), which learns small images in a few epochs.

    A frozen layer whitens 2 x 2 patches. Each block then halves the image, and a maximum over space feeds a
    linear head. The convolutions are initialized to the identity.

    `model(images)` returns logits of shape `(B, num_classes)`, and `model.features(images)` returns the
    pooled features. Before training, call `model.start_from(images)` with a NumPy array of training images,
    to fit the whitening layer. The `classification` and `lra` tasks do that for you.

    Args:
        input_shape: The `(H, W, C)` of one image.
        num_classes: The number of logits.
        widths: The channels of each block. A block is a convolution, a pooling layer and another convolution.
        whitening_bias: Whether the whitening layer learns a bias. That makes a step about a tenth slower.
        test_views: Whether evaluation averages the logits of six views: the image, two shifted copies, and
            their mirror images.
        rngs: The random keys for the initial weights.
    """

    input_form = "image"  # The form in which a Long Range Arena task gives it examples.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        widths: Sequence[int],
        whitening_bias: bool = False,
        test_views: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.whitening = _Whitening(input_shape[-1], whitening_bias)
        inputs = (8 * input_shape[-1], *widths[:-1])
        self.layers = nnx.List[_Layer]()
        for channels, width in zip(inputs, widths, strict=True):
            self.layers.extend([_Layer(channels, width, 2, rngs), _Layer(width, width, 1, rngs)])
        self.head = nnx.Linear(widths[-1], num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.test_views, self.deterministic = test_views, False

    def start_from(self, images: np.ndarray) -> None:
        """Fits the whitening layer to some training images."""
        self.whitening.fit(images)

    def features(self, images: jax.Array) -> jax.Array:
        x = nnx.gelu(self.whitening(images))
        for layer in self.layers:
            x = layer(x)
        return x.max(axis=(1, 2))

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        if not (self.test_views and self.deterministic):
            return self._logits(images)
        padded = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="reflect")
        weighted = []
        for weight, view in ((0.5, images), (0.25, padded[:, :-2, :-2]), (0.25, padded[:, 2:, 2:])):
            weighted += [weight / 2 * self._logits(x) for x in (view, view[:, :, ::-1])]
        return jnp.stack(weighted).sum(axis=0)

    def _logits(self, images: jax.Array) -> jax.Array:
        features = self.features(images)
        return self.head(features / math.sqrt(features.shape[-1]))


class _Whitening(nnx.Module):
    """Projects each 2 x 2 patch onto its principal components, at unit variance and with both signs."""

    def __init__(self, channels: int, bias: bool) -> None:
        self.mean = nnx.Variable(jnp.zeros(4 * channels))
        self.components = nnx.Variable(jnp.eye(4 * channels))
        self.bias = nnx.Param(jnp.zeros(8 * channels)) if bias else None

    def fit(self, images: np.ndarray) -> None:
        patches = np.concatenate(_corners(images), axis=-1).reshape(-1, 4 * images.shape[-1])
        variances, directions = np.linalg.eigh(np.cov(patches, rowvar=False))
        floor = _WHITENING_FLOOR * variances.mean() or 1  # Blank images have no variance.
        self.mean.set_value(patches.mean(axis=0, dtype=np.float64).astype(np.float32))
        self.components.set_value((directions / np.sqrt(variances + floor)).astype(np.float32))

    def __call__(self, images: jax.Array) -> jax.Array:
        if min(images.shape[1:3]) < 2:
            raise ValueError(f"Airbench needs images of at least 2 x 2 pixels, not {images.shape[1:]}.")
        both_signs = jnp.concatenate([self.components[...], -self.components[...]], axis=1)
        x = (jnp.concatenate(_corners(images), axis=-1) - self.mean[...]) @ both_signs
        return x if self.bias is None else x + self.bias[...]


def _corners(x: np.ndarray | jax.Array) -> list[np.ndarray | jax.Array]:
    return [x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]]


class _Layer(nnx.Module):
    def __init__(self, inputs: int, width: int, pool: int, rngs: nnx.Rngs) -> None:
        self.pool = pool
        self.conv = nnx.Conv(inputs, width, (3, 3), use_bias=False, kernel_init=_identity_init, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.8, use_scale=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv(x)
        # An odd side loses its last row, which saves work in every later layer.
        height, width = (side - side % self.pool or side for side in x.shape[1:3])
        return nnx.gelu(self.norm(max_pool(x[:, :height, :width], self.pool)))


def _identity_init(key: jax.Array, shape: Sequence[int], dtype: jnp.dtype = jnp.float32) -> jax.Array:
    """Returns a kernel with Muon's norm, whose first filters are the identity and the rest random."""
    count = min(shape[2:])
    kernel = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape, dtype)
    kernel = kernel.at[..., :count].set(0).at[1, 1, jnp.arange(count), jnp.arange(count)].set(1)
    return kernel * math.sqrt(shape[-1]) / jnp.linalg.norm(kernel)
