"""Defines two Vision Transformers: a plain one to train from scratch, and one for pretrained weights."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from .layers import fold


class ViT(nnx.Module):
    """The plain Vision Transformer of Beyer et al. 2022, for training from scratch.

    It has fixed sinusoidal position embeddings, no class token and no dropout. It classifies the mean of the
    tokens with a small MLP. `model(images)` returns logits of shape `(B, num_classes)`, and
    `model.features(images)` returns that mean.

    Args:
        input_shape: The `(H, W, C)` of one image.
        num_classes: The number of logits.
        patch: The side of the squares of pixels that become tokens.
        width: The size of a token. It must be a multiple of 4 and of `heads`.
        depth: The number of Transformer blocks.
        heads: The number of attention heads.
        mlp_width: The hidden size of each block's MLP.
        rngs: The random keys for the initial weights.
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
        self.blocks = nnx.List([_PlainBlock(width, heads, mlp_width, rngs) for _ in range(depth)])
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


class _PlainBlock(nnx.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, kernel_init=nnx.initializers.xavier_uniform(), rngs=rngs)
        self.heads = heads
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.expand, self.shrink = linear(width, mlp_width), linear(mlp_width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.attention_norm(x)
        x = x + self.out(_attend(self.query(normed), self.key(normed), self.value(normed), self.heads))
        return x + self.shrink(nnx.gelu(self.expand(self.mlp_norm(x))))


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, heads: int) -> jax.Array:
    """Applies multi-head attention to arrays of shape (B, tokens, width)."""
    queries, keys, values = (_as_matrix(x).reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    joined = nnx.dot_product_attention(queries, keys, values).reshape(query.shape)
    return _as_matrix(joined).reshape(query.shape)


def _as_matrix(tokens: jax.Array) -> jax.Array:
    """Returns a row for each token, behind a barrier that also holds for the gradient.

    XLA's GPU compiler would otherwise fuse the joining of the heads into a product, and then fail to tile it.
    """
    return jax.lax.optimization_barrier(tokens.reshape(-1, tokens.shape[-1]))


def _positions(rows: int, columns: int, width: int) -> jax.Array:
    """Returns sines and cosines of each patch's column, then of its row."""
    row, column = jnp.mgrid[:rows, :columns][..., None] * 1e-4 ** jnp.linspace(0, 1, width // 4)
    return jnp.concatenate([jnp.sin(column), jnp.cos(column), jnp.sin(row), jnp.cos(row)], axis=-1)


class ClassTokenViT(nnx.Module):
    """The Vision Transformer that the published weights of ViT (Dosovitskiy et al. 2021) and DINOv2 fit.

    `vit_settings` returns the arguments for a set of weights, and `load_pretrained` loads them.
    `model(images)` returns logits of shape `(B, num_classes)`, and `model.features(images)` returns the final
    class token. Pixels beyond the last whole patch are ignored.

    Args:
        input_shape: The `(H, W, C)` of one image. It fixes the number of position embeddings.
        num_classes: The number of logits.
        patch: The side of the squares of pixels that become tokens.
        width: The size of a token.
        depth: The number of Transformer blocks.
        heads: The number of attention heads.
        mlp_width: The hidden size of each block's MLP.
        layer_scale: Whether each residual branch ends in a learned scale, as in DINOv2.
        epsilon: The epsilon of the layer norms.
        rngs: The random keys for the initial weights.

    Example:
        ```python
        weights = "facebook/dinov2-small"
        arguments = train.models.vit_settings(weights)["arguments"]
        model = train.models.ClassTokenViT((224, 224, 3), 10, **arguments, rngs=nnx.Rngs(0))
        train.models.load_pretrained(model, weights, head=False)
        ```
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
        layer_scale: bool = False,
        epsilon: float = 1e-6,
        rngs: nnx.Rngs,
    ) -> None:
        self.patch = patch
        self.grid = (input_shape[0] // patch, input_shape[1] // patch)
        if not min(self.grid):
            raise ValueError(
                f"Images of {input_shape[:2]} pixels hold no patch of {patch}. Make them larger."
            )
        self.embed = nnx.Linear(input_shape[-1] * patch**2, width, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(width))
        self.positions = nnx.Param(0.02 * rngs.params.normal((1 + self.grid[0] * self.grid[1], width)))
        self.blocks = nnx.List(
            [_ClassTokenBlock(width, heads, mlp_width, layer_scale, epsilon, rngs) for _ in range(depth)]
        )
        self.norm = nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        x = self.embed(fold(images[:, : self.grid[0] * self.patch, : self.grid[1] * self.patch], self.patch))
        x = x.reshape(len(x), -1, x.shape[-1])
        x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], x[:, :1].shape), x], axis=1)
        x += self.positions[...]
        for block in self.blocks:
            # Of the last block's outputs only the class token's is read, so only it is computed.
            x = block(x, 1 if block is self.blocks[-1] else x.shape[1])
        return self.norm(x[:, 0])

    def __call__(self, images: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        return self.head(self.features(images))


class _ClassTokenBlock(nnx.Module):
    def __init__(
        self, width: int, heads: int, mlp_width: int, layer_scale: bool, epsilon: float, rngs: nnx.Rngs
    ) -> None:
        linear = functools.partial(nnx.Linear, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
        self.heads = heads
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.query, self.key, self.value, self.out = (linear(width, width) for _ in range(4))
        self.expand, self.shrink = linear(width, mlp_width), linear(mlp_width, width)
        self.attention_scale = nnx.Param(jnp.ones(width)) if layer_scale else None
        self.mlp_scale = nnx.Param(jnp.ones(width)) if layer_scale else None

    def __call__(self, x: jax.Array, outputs: int) -> jax.Array:
        """Returns the new values of the first `outputs` tokens."""
        y, x = self.attention_norm(x), x[:, :outputs]
        y = self.out(_attend(self.query(y[:, :outputs]), self.key(y), self.value(y), self.heads))
        x += y if self.attention_scale is None else y * self.attention_scale[...]
        y = self.shrink(nnx.gelu(self.expand(self.mlp_norm(x)), approximate=False))
        return x + (y if self.mlp_scale is None else y * self.mlp_scale[...])
