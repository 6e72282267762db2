"""The plain Vision Transformer of Beyer et al. 2022: fixed positions, no class token, no dropout."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from ._patches import fold


class ViT(nnx.Module):
    """Attention among an image's patches, then their mean and a small MLP.

    Args:
        input_shape: One image's (H, W, C).
        num_classes: How many logits to give.
        patch: The side of the squares of pixels that become tokens.
        width: The size of a token.
        depth: Blocks of attention and MLP.
        heads: Attention heads.
        mlp_width: The hidden size of each block's MLP.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        patch: int,
        width: int,
        depth: int,
        heads: int,
        mlp_width: int,
        rngs: nnx.Rngs,
    ) -> None:
        if width % 4 or width % heads:
            raise ValueError(f"width must be a multiple of 4 and of heads={heads}, not {width}.")
        self.patch = patch
        self.embed = nnx.Linear(input_shape[-1] * patch**2, width, rngs=rngs)
        self.blocks = nnx.List([_Block(width, heads, mlp_width, rngs) for _ in range(depth)])
        self.norm, self.hidden = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        x = self.embed(fold(images, self.patch))
        x = (x + _positions(*x.shape[1:]).astype(x.dtype)).reshape(len(x), -1, x.shape[-1])
        for block in self.blocks:
            x = block(x)
        return self.norm(x).mean(axis=1)

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        return self.head(jnp.tanh(self.hidden(self.features(images))))


class _Block(nnx.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.xavier_uniform(), rngs=rngs)
        self.heads = heads
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.expand, self.shrink = linear(width, mlp_width), linear(mlp_width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed, shape = self.attention_norm(x), (*x.shape[:2], self.heads, -1)
        query, key, value = (layer(normed).reshape(shape) for layer in (self.query, self.key, self.value))
        x = x + self.out(nnx.dot_product_attention(query, key, value).reshape(x.shape))
        return x + self.shrink(nnx.gelu(self.expand(self.mlp_norm(x))))


def _positions(rows: int, columns: int, width: int) -> jax.Array:
    """Sines and cosines of each patch's column, then of its row."""
    row, column = jnp.mgrid[:rows, :columns][..., None] * 1e-4 ** jnp.linspace(0, 1, width // 4)
    return jnp.concatenate([jnp.sin(column), jnp.cos(column), jnp.sin(row), jnp.cos(row)], axis=-1)
