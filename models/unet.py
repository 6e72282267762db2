"""Defines a U-Net for denoising and diffusion, and the DDIM sampler (Song et al. 2021)."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .layers import fold, unfold
from .transformer import TextEncoder

_FREQUENCIES = 32


class UNet(nnx.Module):
    """A U-Net for denoising and diffusion, conditioned on a noise level and a class.

    `model(images, time=None, labels=None, rngs=None)` takes images of any size, and returns an array of the
    same shape. `time` is each image's noise level from 0 to 1, and defaults to 0. `labels` defaults to "any
    class". `rngs` is needed only for dropout.

    Args:
        channels: The number of channels in an image.
        num_classes: The number of classes. The extra label `num_classes` means "any class".
        widths: The channels at each resolution. Each resolution has half the height and width of the one
            before.
        blocks: The number of residual blocks at each resolution, on both the downward and the upward path.
        patch: The side of the squares of pixels that the first layer treats as one position.
        attention: Whether the lowest resolution has self-attention.
        dropout: The dropout rate inside each block.
        rngs: The random keys for the initial weights.

    Attributes:
        condition_size: The size of the vector that a class or a caption is embedded as.
    """

    def __init__(
        self,
        channels: int,
        num_classes: int = 0,
        *,
        widths: Sequence[int],
        blocks: int = 1,
        patch: int = 1,
        attention: bool = False,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.patch, self.num_classes = patch, num_classes
        self.condition_size = context = 4 * widths[0]
        steps = list(itertools.pairwise(widths))

        def stages() -> nnx.List:
            return nnx.List(
                [nnx.List([_Block(w, context, dropout, rngs) for _ in range(blocks)]) for w in widths]
            )

        self.embed_time = nnx.Linear(2 * _FREQUENCIES, context, rngs=rngs)
        self.embed_label = nnx.Embed(
            num_classes + 1, context, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.mix_context = nnx.Linear(context, context, rngs=rngs)
        self.stem = nnx.Conv(channels * patch**2, widths[0], (3, 3), rngs=rngs)
        self.down, self.up = stages(), stages()
        self.shrink = nnx.List([nnx.Linear(4 * outer, inner, rngs=rngs) for outer, inner in steps])
        self.grow = nnx.List([nnx.Linear(inner, 4 * outer, rngs=rngs) for outer, inner in steps])
        self.attention = _Attention(widths[-1], rngs) if attention else None
        self.head = nnx.Conv(
            widths[0], channels * patch**2, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(
        self,
        images: jax.Array,
        time: jax.Array | None = None,
        labels: jax.Array | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> jax.Array:
        """Returns the output images. `time` is each image's noise level, from 0 to 1."""
        time = jnp.zeros(len(images)) if time is None else time
        labels = jnp.full(len(images), self.num_classes) if labels is None else labels
        return self.given(images, time, self.embed_label(labels), rngs)

    def given(
        self, images: jax.Array, time: jax.Array, condition: jax.Array, rngs: nnx.Rngs | None
    ) -> jax.Array:
        """Returns the output images for any embedded condition, of shape (B, `condition_size`)."""
        angles = time[:, None] * jnp.geomspace(1, 1000, _FREQUENCIES)
        context = self.embed_time(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1))
        context = nnx.silu(self.mix_context(nnx.silu(context + condition)))

        x = self.stem(fold(images, self.patch))
        skips = []
        for level, stage in enumerate(self.down):
            if level:
                skips.append(x)
                x = self.shrink[level - 1](fold(x, 2))
            for block in stage:
                x = block(x, context, rngs)
        if self.attention is not None:
            x = self.attention(x)
        for level in reversed(range(len(self.up))):
            for block in self.up[level]:
                x = block(x, context, rngs)
            if level:
                skip = skips.pop()
                x = skip + unfold(self.grow[level - 1](x), 2)[:, : skip.shape[1], : skip.shape[2]]
        return unfold(self.head(x), self.patch)[:, : images.shape[1], : images.shape[2]]


class CaptionedUNet(nnx.Module):
    """A `UNet` that is conditioned on a caption instead of a class.

    It is called as `model(images, time, tokens, token_mask, rngs=None)`, and returns an array with the shape
    of the images.

    Args:
        unet: The U-Net. Its label embedding is removed, so it can no longer be called by itself.
        text_encoder: An encoder that returns vectors of size `unet.condition_size`.
    """

    def __init__(self, unet: UNet, text_encoder: TextEncoder) -> None:
        del unet.embed_label
        self.unet, self.text_encoder = unet, text_encoder

    def __call__(
        self,
        images: jax.Array,
        time: jax.Array,
        tokens: jax.Array,
        token_mask: jax.Array,
        rngs: nnx.Rngs | None = None,
    ) -> jax.Array:
        return self.unet.given(images, time, self.text_encoder(tokens, token_mask), rngs)


class _Block(nnx.Module):
    def __init__(self, width: int, context: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.first = nnx.Conv(width, width, (3, 3), rngs=rngs)
        self.modulate = nnx.Linear(context, 2 * width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout)
        self.second = nnx.Conv(width, width, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array, context: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        scale, shift = jnp.split(self.modulate(context)[:, None, None], 2, axis=-1)
        y = nnx.silu(self.first(self.norm(x)) * (1 + scale) + shift)
        return x + self.second(self.dropout(y, rngs=rngs))


class _Attention(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(
            1, width, out_kernel_init=nnx.initializers.zeros, decode=False, keep_rngs=False, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.attend(self.norm(x).reshape(len(x), -1, x.shape[-1])).reshape(x.shape)


def ddim_sample(
    denoise: Callable[[jax.Array, jax.Array], jax.Array],
    alpha_bars: np.ndarray,
    key: jax.Array,
    shape: tuple[int, ...],
    *,
    steps: int,
    eta: float = 0.0,
) -> jax.Array:
    """Draws samples from a diffusion model with the DDIM sampler (Song et al. 2021).

    Args:
        denoise: A function of `(noisy, t)` that estimates the clean data. `t` is one integer for the whole
            batch, and indexes `alpha_bars`.
        alpha_bars: The signal's fraction of the variance at each `t`, as `ip.recipes.noise_schedule` returns
            it.
        key: The random key for the noise.
        shape: The shape of the batch of samples.
        steps: The number of evenly spaced values of `t` to visit, from 1 to `len(alpha_bars)`.
        eta: How much fresh noise each step adds, from 0 to 1. 0 adds none, and 1 is DDPM's ancestral sampler.

    Returns:
        A float32 array of the given shape.

    Raises:
        ValueError: If `steps` or `eta` is out of its range.
    """
    if not (1 <= steps <= len(alpha_bars) and 0 <= eta <= 1):
        raise ValueError(
            f"The sampler needs 1 to {len(alpha_bars)} steps and eta from 0 to 1, not {steps} and {eta}."
        )
    times = np.linspace(len(alpha_bars) - 1, 0, steps).round().astype(np.int32)
    now = np.asarray(alpha_bars, np.float64)[times]
    after = np.append(now[1:], 1.0)
    noise_weight = eta * np.sqrt((1 - after) / (1 - now) * (1 - now / after))
    # The next x is a weighted sum of the present one, the estimate of the clean data, and fresh noise.
    x_weight = np.sqrt(np.maximum(1 - after - noise_weight**2, 0) / (1 - now))
    clean_weight = np.sqrt(after) - x_weight * np.sqrt(now)
    weights = np.stack([x_weight, clean_weight, noise_weight], axis=1).astype(np.float32)

    def step(x: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        t, weight, step_key = inputs
        noise = jax.random.normal(step_key, shape, x.dtype)
        return weight[0] * x + weight[1] * denoise(x, t) + weight[2] * noise, None

    keys = jax.random.split(key, steps + 1)
    start = jax.random.normal(keys[0], shape, jnp.float32)
    return jax.lax.scan(step, start, (jnp.asarray(times), jnp.asarray(weights), keys[1:]))[0]
