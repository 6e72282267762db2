"""Transforms that add Gaussian noise, at one level or along a diffusion schedule."""

import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import unknown_name, whole_number
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainState

_LARGEST_BETA = 0.999


class _Noising(BatchStep):
    """A step that adds "noisy", which would stop matching "image" if a later step changed that."""

    keeps_range = True

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        state.derived_fields["noisy"] = self.kind


class add_noise(_Noising):
    """Adds the field `"noisy"`, which is `"image"` plus Gaussian noise. `"image"` stays clean.

    Put it after every step that changes `"image"`, or the two fields would no longer match.

    Args:
        stddev: The standard deviation of the noise, in the units that the image has at this step.
    """

    stddev: float

    def check(self) -> None:
        if not self.stddev >= 0:
            raise ValueError(f"stddev must be at least 0, not {self.stddev}.")

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images = self.require_field(batch, "image")
        return {**batch, "noisy": images + np.float32(self.stddev) * rng.normal("noise", images.shape[1:])}


def noise_schedule(name: str, timesteps: int = 1000) -> np.ndarray:
    """Returns a diffusion schedule: the fraction of the variance that is signal (alpha bar) at each `t`.

    Args:
        name: `"linear"` (Ho et al. 2020) or `"cosine"` (Nichol and Dhariwal 2021).
        timesteps: The number of values that `t` takes. The linear schedule's betas are scaled so that it ends
            at about the same noise level for any number.

    Returns:
        An array of shape `(timesteps,)`, which falls from near 1 to near 0.

    Raises:
        ValueError: If the name is unknown.
    """
    timesteps = whole_number("timesteps", timesteps, least=1)
    cosine = np.cos((np.linspace(0, 1, timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = {"linear": np.linspace(0.1, 20, timesteps) / timesteps, "cosine": 1 - cosine[1:] / cosine[:-1]}
    if name not in betas:
        raise unknown_name("noise schedule", name, betas)
    return np.cumprod(1 - np.minimum(betas[name], _LARGEST_BETA))


class diffuse(_Noising):
    """Adds a uniformly drawn "t", standard normal "noise", and "noisy": the image at that noise level."""

    schedule: str
    timesteps: int

    def check(self) -> None:
        noise_schedule(self.schedule, self.timesteps)

    def check_input(self, batch: Batch, state: ChainState) -> None:
        self.require_images(batch, state)

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        images, alpha_bars = batch["image"], noise_schedule(self.schedule, self.timesteps)
        t, noise = rng.integers("t", len(alpha_bars)), rng.normal("noise", images.shape[1:])
        scales = np.sqrt([alpha_bars, 1 - alpha_bars]).astype(np.float32)
        signal, spread = jnp.asarray(scales)[:, t, None, None, None]
        return {**batch, "t": t, "noise": noise, "noisy": signal * images + spread * noise}
