"""A diffusion model that predicts velocity (Salimans and Ho 2022), by class where there are labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts as mesh
from train import models
from train.tasks import data as loading
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.losses import require_classes
from train.tasks.pictures import side_by_side

# Removing Gaussian noise of one known level.


class Denoise(Task):
    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        augment = ip.random_flip() if self.config.flip else None
        noise = self.noise_options()
        sources, sizing = loading.sources(self.config), loading.sizing(self.config)
        return ip.recipes.denoising(sources, augment=augment, **sizing, **noise, **options)

    def unused_fields(self) -> dict[str, str]:
        return loading.unused_fields(self.config, self.data.info)

    def noise_options(self) -> dict[str, Any]:
        return {"stddev": self.config.stddev}

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return models.UNet(self.image_shape[-1], **self.config.unet, rngs=rngs)

    def denoised(self, model: Any, batch: Batch, rngs: nnx.Rngs | None = None) -> jax.Array:
        return model(batch["noisy"] / (1 + self.config.stddev**2) ** 0.5, rngs=rngs)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        error = mean_squared(self.denoised(model, batch, rngs) - batch["image"])
        return {"loss": error, "mse": error}

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        denoised = jax.jit(self.denoised)(model, batch)
        columns = {"noisy": batch["noisy"], "denoised": denoised, "clean": batch["image"]}
        return {"denoised": side_by_side(columns)}


def mean_squared(errors: jax.Array) -> jax.Array:
    return (errors**2).mean(axis=(1, 2, 3))


# A diffusion model that predicts velocity (Salimans and Ho 2022), by class where there are labels.


_COLUMNS, _ROWS = 10, 6  # of the picture: a class to a column


class Diffusion(Denoise):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._alpha_bars = ip.recipes.noise_schedule(config.schedule, config.timesteps)
        self._num_classes = self.data.info.num_classes or 0
        self._sample = jax.jit(self._run_sampler)
        # Traced now, so that a wrong sampler setting is refused before training, not after.
        jax.eval_shape(lambda: self._ddim(lambda x, _: x, jax.random.key(0), 1))

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        data = super().load_data(**options)
        if "label" in data.info.fields:
            require_classes(data, unlabelled_too=True)
        return data

    def noise_options(self) -> dict[str, Any]:
        return {"schedule": self.config.schedule, "timesteps": self.config.timesteps}

    def unused_fields(self) -> dict[str, str]:
        by_class = () if self._num_classes else ("label_dropout", "sampler.guidance")
        return super().unused_fields() | dict.fromkeys(by_class, "the images have no labels")

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return models.UNet(self.image_shape[-1], self._num_classes, **self.config.unet, rngs=rngs)

    def _scales(self, t: jax.Array) -> jax.Array:
        """The signal's and the noise's, shaped to multiply images."""
        table = jnp.asarray(np.sqrt([self._alpha_bars, 1 - self._alpha_bars]), jnp.float32)
        return table[:, t, None, None, None]

    def _clean(self, noisy: jax.Array, t: jax.Array, velocity: jax.Array) -> jax.Array:
        signal, spread = self._scales(t)
        return signal * noisy - spread * velocity

    def denoised(self, model: Any, batch: Batch, rngs: nnx.Rngs | None = None) -> jax.Array:
        velocity = model(batch["noisy"], batch["t"] / self.config.timesteps, batch.get("label"), rngs)
        return self._clean(batch["noisy"], batch["t"], velocity)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        labels, t = batch.get("label"), batch["t"]
        if training and labels is not None:  # guidance needs the model to work without the class too
            hidden = jax.random.bernoulli(rngs.labels(), self.config.label_dropout, labels.shape)
            labels = jnp.where(hidden, self._num_classes, labels)
        velocity = model(batch["noisy"], t / self.config.timesteps, labels, rngs)
        signal, spread = self._scales(t)
        return {
            "loss": mean_squared(velocity - (signal * batch["noise"] - spread * batch["image"])),
            "mse": mean_squared(self._clean(batch["noisy"], t, velocity) - batch["image"]),
        }

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        labels = numbers % max(self._num_classes, 1)
        return Samples(self._sample(model, key, labels), labels if self._num_classes else None)

    def _run_sampler(self, model: Any, key: jax.Array, labels: jax.Array) -> jax.Array:
        guidance = self.config.sampler.guidance

        def denoise(noisy: jax.Array, t: jax.Array) -> jax.Array:
            batch = {"noisy": mesh.split(noisy), "t": jnp.full(len(noisy), t)}
            clean = self.denoised(model, {**batch, "label": labels})
            if self._num_classes and guidance != 1:
                clean += (guidance - 1) * (clean - self.denoised(model, batch))
            return clean.clip(-1, 1)

        return mesh.whole(self._ddim(denoise, key, len(labels)))

    def _ddim(self, denoise: Any, key: jax.Array, count: int) -> jax.Array:
        sampler, shape = self.config.sampler, (count, *self.image_shape)
        return models.ddim_sample(denoise, self._alpha_bars, key, shape, steps=sampler.steps, eta=sampler.eta)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        images, labels = self.sample(model, jax.random.key(0), np.tile(np.arange(_COLUMNS), _ROWS))
        samples = contact_sheet(images, self.captions(labels), columns=_COLUMNS)
        return {**super().pictures(model, split, scores), "samples": samples}
