"""Sampling from a diffusion model with DDIM (Song et al. 2021)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def ddim_sample(
    denoise: Callable[[jax.Array, jax.Array], jax.Array],
    alpha_bars: np.ndarray,
    key: jax.Array,
    shape: tuple[int, ...],
    *,
    steps: int,
    eta: float = 0.0,
) -> jax.Array:
    """Turns noise of `shape` into samples.

    Args:
        denoise: Estimates the clean data from `(noisy, t)`, with one t for the whole batch.
        alpha_bars: The signal's share of the variance at each t.
        key: Sets the noise.
        shape: The samples'.
        steps: How many evenly spaced values of t to visit.
        eta: 0 adds no noise on the way; 1 is DDPM's ancestral sampler.
    """
    if not (1 <= steps <= len(alpha_bars) and 0 <= eta <= 1):
        raise ValueError(
            f"The sampler needs 1 to {len(alpha_bars)} steps and eta on 0 to 1, not {steps}, {eta}."
        )
    times = np.linspace(len(alpha_bars) - 1, 0, steps).round().astype(np.int32)
    now = np.asarray(alpha_bars, np.float64)[times]
    after = np.append(now[1:], 1.0)
    fresh = eta * np.sqrt((1 - after) / (1 - now) * (1 - now / after))
    # The next x is its share of the clean estimate, the noise that this implies, and fresh noise.
    of_x = np.sqrt(np.maximum(1 - after - fresh**2, 0) / (1 - now))
    weights = np.stack([of_x, np.sqrt(after) - of_x * np.sqrt(now), fresh], axis=1).astype(np.float32)

    def step(x: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        t, weight, step_key = inputs
        noise = jax.random.normal(step_key, shape, x.dtype)
        return weight[0] * x + weight[1] * denoise(x, t) + weight[2] * noise, None

    keys = jax.random.split(key, steps + 1)
    start = jax.random.normal(keys[0], shape, jnp.float32)
    return jax.lax.scan(step, start, (jnp.asarray(times), jnp.asarray(weights), keys[1:]))[0]
