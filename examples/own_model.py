"""Defines two classifiers of your own for the train loop: one in NNX, and one in Linen.

python -m train.main --config=configs/mnist.py --config.model=examples/own_model.py:Perceptron
python -m train.main --config=configs/mnist.py --config.model=examples/own_model.py:Bridged
Give either its arguments with flags such as --config.model_args.width=64.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx


class Perceptron(nnx.Module):
    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs, width: int = 512
    ) -> None:
        self.hidden = nnx.Linear(math.prod(input_shape), width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)  # The loop turns it off for evaluation.
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        features = nnx.relu(self.hidden(inputs.reshape(len(inputs), -1)))
        return self.head(self.dropout(features, rngs=rngs))


class LinenNet(linen.Module):
    num_classes: int
    width: int = 32

    @linen.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width in (self.width, 2 * self.width):
            x = linen.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            x = linen.relu(linen.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = linen.Dropout(0.1, deterministic=not train)(x.reshape(len(x), -1))
        return linen.Dense(self.num_classes)(x)


class Bridged(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, rngs: nnx.Rngs, **kw: Any) -> None:
        self.net = nnx.bridge.ToNNX(LinenNet(num_classes, **kw))
        nnx.bridge.lazy_init(self.net, jnp.zeros((1, *input_shape)), train=False, rngs=rngs)

    def __call__(self, inputs: jax.Array, train: bool = False, rngs: nnx.Rngs | None = None) -> jax.Array:
        return self.net(inputs, train=train, rngs=rngs, mutable=["batch_stats"] if train else False)
