"""Removing Gaussian noise of one known level."""

from typing import Any

import jax
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from train import models
from train.tasks import loading
from train.tasks.base import Batch, Scores, Task
from train.tasks.pictures import side_by_side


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
