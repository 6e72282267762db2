"""Mixed precision for any of these models."""

import jax.numpy as jnp
from flax import nnx

from .state_space import ChannelMix

_HEAVY_LAYERS = (nnx.Conv, nnx.Linear, nnx.LinearGeneral, nnx.BatchNorm, ChannelMix)
_OUTPUT_LAYERS = ("head", "to_posterior", "up_outer")


def use_bfloat16(model: nnx.Module) -> None:
    """Makes convolutions and matrix products compute in bfloat16.

    Parameters, batch statistics, a state-space model's dynamics and the outputs stay float32.
    """
    for path, layer in nnx.iter_modules(model):
        if isinstance(layer, _HEAVY_LAYERS) and path and path[-1] not in _OUTPUT_LAYERS:
            layer.dtype = jnp.bfloat16
