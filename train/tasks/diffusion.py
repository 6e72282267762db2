"""The tasks that remove noise from images: at one fixed level, or as a diffusion model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts, models
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.data import load_sources, resize_options, unused_data_fields
from train.tasks.losses import require_classes
from train.tasks.model_choice import call_model, choose_model, unused_model_fields
from train.tasks.pictures import side_by_side

# The picture of samples has one class in each column.
_COLUMNS = 10
_ROWS = 6


class Denoise(Task):
    """Trains a model to remove Gaussian noise of one known level."""

    num_classes = 0

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        augment = ip.random_flip() if self.config.flip else None
        options |= resize_options(self.config) | self.noise_options()
        return ip.recipes.denoising(load_sources(self.config), augment=augment, **options)

    def unused_fields(self) -> dict[str, str]:
        return unused_model_fields(self.config) | unused_data_fields(self.config, self.data)

    def noise_options(self) -> dict[str, Any]:
        """Returns the recipe's arguments that choose the noise."""
        return {"stddev": self.config.stddev}

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return choose_model(self.config, self.run_context.code)(self.image_shape, self.num_classes, rngs=rngs)

    def denoised(
        self, model: Any, batch: Batch, rngs: nnx.Rngs | None = None, training: bool = False
    ) -> jax.Array:
        """Returns the model's estimate of the clean images."""
        inputs = batch["noisy"] / (1 + self.config.stddev**2) ** 0.5
        return call_model(model, inputs, shape=inputs.shape, rngs=rngs, training=training)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        error = _mean_squared(self.denoised(model, batch, rngs, training) - batch["image"])
        return {"loss": error, "mse": error}

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        denoised = jax.jit(self.denoised)(model, batch)
        columns = {"noisy": batch["noisy"], "denoised": denoised, "clean": batch["image"]}
        return {"denoised": side_by_side(columns)}


def _mean_squared(errors: jax.Array) -> jax.Array:
    return (errors**2).mean(axis=(1, 2, 3))


class Diffusion(Denoise):
    """Trains a diffusion model that predicts velocity (Salimans and Ho 2022), by class if there are any."""

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._alpha_bars = ip.recipes.noise_schedule(config.schedule, config.timesteps)
        self.num_classes = self.data.info.num_classes or 0
        self._sample = jax.jit(self._run_sampler)
        # Tracing the sampler refuses a wrong setting before training, instead of after it.
        jax.eval_shape(lambda: self._ddim(lambda x, _: x, jax.random.key(0), 1))

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        data = super().load_data(**options)
        if "label" in data.info.fields:
            require_classes(data, allow_unlabelled=True)
        return data

    def noise_options(self) -> dict[str, Any]:
        return {"schedule": self.config.schedule, "timesteps": self.config.timesteps}

    def unused_fields(self) -> dict[str, str]:
        unused = super().unused_fields()
        if not self.num_classes:
            unused |= dict.fromkeys(["label_dropout", "sampler.guidance"], "the images have no labels")
        return unused

    def _scales(self, t: jax.Array) -> jax.Array:
        """Returns the scales of the signal and of the noise at `t`, shaped to multiply images."""
        table = jnp.asarray(np.sqrt([self._alpha_bars, 1 - self._alpha_bars]), jnp.float32)
        return table[:, t, None, None, None]

    def _clean(self, noisy: jax.Array, t: jax.Array, velocity: jax.Array) -> jax.Array:
        alpha, sigma = self._scales(t)
        return alpha * noisy - sigma * velocity

    def denoised(
        self, model: Any, batch: Batch, rngs: nnx.Rngs | None = None, training: bool = False
    ) -> jax.Array:
        return self._clean(batch["noisy"], batch["t"], self.velocity(model, batch, rngs, training))

    def velocity(self, model: Any, batch: Batch, rngs: nnx.Rngs | None, training: bool) -> jax.Array:
        """Calls the model on "noisy", "t" and "label". Without labels, it gets the label `num_classes`."""
        noisy, time = batch["noisy"], batch["t"] / self.config.timesteps
        labels = batch["label"] if "label" in batch else jnp.full(len(noisy), self.num_classes)
        return call_model(model, noisy, time, labels, shape=noisy.shape, rngs=rngs, training=training)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        labels, t = batch.get("label"), batch["t"]
        if training and labels is not None:  # Guidance needs a model that also works without a class.
            hidden = jax.random.bernoulli(rngs.labels(), self.config.label_dropout, labels.shape)
            batch = {**batch, "label": jnp.where(hidden, self.num_classes, labels)}
        velocity = self.velocity(model, batch, rngs, training)
        alpha, sigma = self._scales(t)
        return {
            "loss": _mean_squared(velocity - (alpha * batch["noise"] - sigma * batch["image"])),
            "mse": _mean_squared(self._clean(batch["noisy"], t, velocity) - batch["image"]),
        }

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        labels = numbers % max(self.num_classes, 1)
        return Samples(self._sample(model, key, labels), labels if self.num_classes else None)

    def _run_sampler(self, model: Any, key: jax.Array, labels: jax.Array) -> jax.Array:
        guidance = self.config.sampler.guidance

        def denoise(noisy: jax.Array, t: jax.Array) -> jax.Array:
            batch = {"noisy": hosts.split(noisy), "t": jnp.full(len(noisy), t)}
            clean = self.denoised(model, {**batch, "label": labels})
            if self.num_classes and guidance != 1:
                clean += (guidance - 1) * (clean - self.denoised(model, batch))
            return clean.clip(-1, 1)

        return hosts.whole(self._ddim(denoise, key, len(labels)))

    def _ddim(self, denoise: Any, key: jax.Array, count: int) -> jax.Array:
        sampler, shape = self.config.sampler, (count, *self.image_shape)
        return models.ddim_sample(denoise, self._alpha_bars, key, shape, steps=sampler.steps, eta=sampler.eta)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        images, labels = self.sample(model, jax.random.key(0), np.tile(np.arange(_COLUMNS), _ROWS))
        samples = contact_sheet(images, self.captions(labels), columns=_COLUMNS)
        return {**super().pictures(model, split, scores), "samples": samples}
