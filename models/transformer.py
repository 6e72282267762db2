"""Defines two Transformer encoders: the Long Range Arena's (Tay et al. 2021), and one for captions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

_QUERIES_AT_ONCE = 1024  # Path-X's whole attention matrix is a gigabyte for each head and example.


class Transformer(nnx.Module):
    """The Transformer classifier of the Long Range Arena (Tay et al. 2021).

    `model(tokens, rngs)` takes integers of shape `(B, length)`, and returns logits of shape
    `(B, num_classes)`. It needs `rngs` only for dropout. For more than 2,048 tokens, attention is computed in
    blocks to save memory, and is still exact.

    Args:
        input_shape: The `(length,)` of one sequence.
        num_classes: The number of logits.
        width: The size of a token's embedding. It must be even.
        depth: The number of Transformer blocks.
        heads: The number of attention heads.
        attention_width: The total size of the queries of all heads. It must be a multiple of `heads`.
        mlp_width: The hidden size of each MLP, including the classifier's.
        class_token: Whether to classify from an added token instead of from the mean of all tokens.
        learn_positions: Whether the position embeddings are learned instead of sinusoidal.
        dropout: The dropout rate of the activations.
        attention_dropout: The dropout rate of the attention weights.
        vocabulary: The number of different tokens.
        rngs: The random keys for the initial weights.
    """

    input_form = "tokens"  # The form in which a Long Range Arena task gives it examples.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        width: int,
        depth: int,
        heads: int,
        attention_width: int,
        mlp_width: int,
        class_token: bool = True,
        learn_positions: bool = True,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        vocabulary: int = 256,
        rngs: nnx.Rngs,
    ) -> None:
        if attention_width % heads or width % 2:
            raise ValueError(f"width must be even, and attention_width a multiple of heads={heads}.")
        length = input_shape[0] + 1 if class_token else input_shape[0]
        self.embed = nnx.Embed(vocabulary, width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros(width)) if class_token else None
        self.positions = nnx.Param(0.02 * rngs.params.normal((length, width))) if learn_positions else None
        self.dropout = nnx.Dropout(dropout)
        sizes = width, heads, attention_width, mlp_width
        self.blocks = nnx.List([_Block(*sizes, dropout, attention_dropout, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.hidden = nnx.Linear(width, mlp_width, rngs=rngs)
        self.head = nnx.Linear(mlp_width, num_classes, rngs=rngs)

    def __call__(self, tokens: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = self.embed(tokens)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], x[:, :1].shape), x], axis=1)
        x += _sinusoids(*x.shape[1:]) if self.positions is None else self.positions[...]
        x = self.dropout(x, rngs=rngs)
        for block in self.blocks:
            # Of the last block's outputs only the class token's is read, so only it is computed.
            only_class_token = self.class_token is not None and block is self.blocks[-1]
            x = block(x, 1 if only_class_token else x.shape[1], rngs)
        return self.head(nnx.relu(self.hidden(self.norm(x).mean(axis=1))))


class TextEncoder(nnx.Module):
    """A text encoder that maps each text to one vector.

    It embeds the tokens, applies `depth` Transformer blocks, and projects the mean over the tokens.
    `model(tokens, token_mask)` takes two arrays of shape `(B, length)`, and returns one of shape
    `(B, outputs)`. Padding has no effect on the result.

    Args:
        outputs: The size of the vector.
        vocabulary_size: The number of different tokens.
        length: The number of tokens in a text, including its padding.
        width: The size of a token's embedding. If there are blocks, it must be a multiple of `heads`.
        depth: The number of Transformer blocks. With 0, word order is ignored.
        heads: The number of attention heads.
        rngs: The random keys for the initial weights.
    """

    def __init__(
        self,
        outputs: int,
        *,
        vocabulary_size: int,
        length: int,
        width: int,
        depth: int,
        heads: int,
        rngs: nnx.Rngs,
    ) -> None:
        if depth and width % heads:
            raise ValueError(f"width must be a multiple of heads={heads}, not {width}.")
        # A word that training never sees keeps its small first value, and so hardly moves the mean.
        small = nnx.initializers.normal(0.02)
        self.embed = nnx.Embed(vocabulary_size, width, embedding_init=small, rngs=rngs)
        self.positions = nnx.Param(small(rngs.params(), (length, width))) if depth else None
        self.blocks = nnx.List([_Block(width, heads, width, 4 * width, 0, 0, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, outputs, rngs=rngs)

    def __call__(self, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Takes two arrays of shape (B, length), and returns one of shape (B, outputs)."""
        x = self.embed(tokens)
        if self.positions is not None:
            x += self.positions[...]
        for block in self.blocks:
            x = block(x, x.shape[1], None, token_mask[:, None, None])
        counts = jnp.maximum(token_mask.sum(axis=1, keepdims=True), 1)
        return self.head(self.norm(x.sum(axis=1, where=token_mask[..., None]) / counts))


class _Block(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        attention_width: int,
        mlp_width: int,
        dropout: float,
        attention_dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads,
            width,
            attention_width,
            use_bias=False,
            dropout_rate=attention_dropout,
            attention_fn=attention_in_blocks,
            decode=False,
            keep_rngs=False,
            rngs=rngs,
        )
        self.expand = nnx.Linear(width, mlp_width, rngs=rngs)
        self.shrink = nnx.Linear(mlp_width, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout)

    def __call__(
        self, x: jax.Array, outputs: int, rngs: nnx.Rngs | None, mask: jax.Array | None = None
    ) -> jax.Array:
        """Returns the new values of the first `outputs` tokens. `mask` marks the tokens to attend to."""
        y = self.attention_norm(x)
        x = x[:, :outputs] + self.dropout(
            self.attention(y[:, :outputs], y, y, mask=mask, rngs=rngs), rngs=rngs
        )
        y = self.dropout(nnx.gelu(self.expand(self.mlp_norm(x))), rngs=rngs)
        return x + self.dropout(self.shrink(y), rngs=rngs)


def attention_in_blocks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    dropout_rng: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """Computes exact attention for one block of queries at a time, and recomputes it for the gradient."""
    count, length, *head_shape = query.shape
    if length <= 2 * _QUERIES_AT_ONCE:
        return nnx.dot_product_attention(query, key, value, dropout_rng=dropout_rng, **options)

    @jax.checkpoint
    def attend(indexed_block: tuple[jax.Array, jax.Array]) -> jax.Array:
        index, queries = indexed_block
        rng = None if dropout_rng is None else jax.random.fold_in(dropout_rng, index)
        return nnx.dot_product_attention(queries, key, value, dropout_rng=rng, **options)

    padded = jnp.pad(query, [(0, 0), (0, -length % _QUERIES_AT_ONCE), (0, 0), (0, 0)])
    blocks = padded.reshape(count, -1, _QUERIES_AT_ONCE, *head_shape).swapaxes(0, 1)
    attended = jax.lax.map(attend, (jnp.arange(len(blocks)), blocks))
    return attended.swapaxes(0, 1).reshape(padded.shape)[:, :length]


def _sinusoids(length: int, width: int) -> jax.Array:
    angles = jnp.arange(length)[:, None] * 1e-4 ** jnp.linspace(0, 1, width // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)
