"""The tasks that remove noise from images: at one fixed level, or as a diffusion model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet, holds_latents
from train import hosts, models
from train.config_fields import is_import_path
from train.tasks import text
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.data import load_sources, resize_options, unused_data_fields
from train.tasks.latent_space import LatentSpace, autoencoder_of, has_mirrors, latent_shape
from train.tasks.losses import require_classes
from train.tasks.model_choice import call_model, choose_model, unused_model_fields
from train.tasks.pictures import side_by_side, wrapped

# The picture of samples has one class or caption in each column. Latents get fewer rows, as decoding is slow.
_COLUMNS = 10
_ROWS, _LATENT_ROWS = 6, 3


class Denoise(Task):
    """Trains a model to remove Gaussian noise of one fixed level. Its name in a config is `denoise`.

    **Your own model** is created with a `num_classes` of 0. It is called as `model(noisy)`, and returns the
    clean images. The noisy images are first divided by `sqrt(1 + stddev**2)`, so that their scale is about
    the same at any noise level.

    **Metrics.** `loss` and `mse` are both the mean squared error against the clean image, on a pixel range of
    -1 to 1.

    **Pictures.** `denoised.png` shows noisy, denoised and clean images side by side.
    """

    num_classes = 0

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        return self._pixel_recipe(load_sources(self.config), **options)

    def _pixel_recipe(self, sources: Any, **options: Any) -> ip.recipes.Recipe:
        augment = ip.random_flip() if self.config.flip else None
        options |= resize_options(self.config) | self.noise_options()
        return ip.recipes.denoising(sources, augment=augment, **options)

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
    """Trains a diffusion model, conditioned on classes or captions. Its name in a config is `diffusion`.

    The model predicts the velocity (Salimans and Ho 2022), and samples are drawn with DDIM. The data may be
    images or cached latents. If `ema_decay` is set, as it is in the shipped config, scoring and sampling use
    the averaged weights.

    **Conditioning.** If `config.condition` is unset, the model is conditioned on the labels. If the data has
    captions and no labels, it is conditioned on the captions. With your own model or task, captions are used
    only if you set `condition=caption`. For classifier-free guidance, training hides the condition with
    probability `label_dropout`. A hidden caption is the empty string.

    The built-in U-Net takes one vector for each caption. That vector comes from a small text encoder, which
    is trained with it and configured by `config.text`. The workdir keeps ten captions from the last held-out
    split, and samples from those if you give none.

    **Your own model** returns the velocity, with the shape of `noisy`. `time` has a value from 0 to 1 for
    each example. On latents, `input_shape` is the shape of a latent.

    - With labels, it is called as `model(noisy, time, labels)`. The label `num_classes` means "any class", so
      an embedding needs `num_classes + 1` rows. An example without a label has -1, which indexes that last
      row too.
    - With captions, it is called as `model(noisy, time, tokens, token_mask)`, and `num_classes` is the size
      of the vocabulary.

    **Metrics.** `loss` is the mean squared error of the velocity. `mse` is that of the clean image that the
    velocity implies, on a pixel range of -1 to 1, or that of the scaled latent. `--mode=eval` also reports a
    Fréchet distance.

    **Pictures.** `samples.png` has a column of samples for each of up to ten classes or captions.
    `denoised.png` shows noisy, denoised and clean images side by side.
    """

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self._alpha_bars = ip.recipes.noise_schedule(config.schedule, config.timesteps)
        self.num_classes = 0 if self.takes_captions else self.data.info.num_classes or 0
        if holds_latents(self.data.info):
            self.image_shape = self._latent_space.image_shape
        self._sample = jax.jit(self._run_sampler)
        # Tracing the sampler rejects a wrong setting before training, instead of after it.
        jax.eval_shape(lambda: self._ddim(lambda x, _: x, jax.random.key(0), 1))

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Keeps a resumed run's condition. A new run chooses one in `load_data`, as that needs the data."""
        return super().derive_fields(config, saved) | {"condition": saved["condition"] if saved else None}

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, sources = self.config, load_sources(self.config)
        info = sources["train"].info
        if config.condition is None and self.run_context.is_new:
            config.condition = "caption" if self._has_only_captions(info) else "label"
        if self.takes_captions:
            text.require_captions(self, info)
            options["text"] = text.tokenize_step(self, drop=config.label_dropout)
        if holds_latents(info):
            if config.flip and not has_mirrors(info):
                raise ValueError(
                    f"config.flip needs the latents of the mirror images, which {info.name} lacks. Cache "
                    "them too, or leave flip out."
                )
            space = LatentSpace(config.autoencoder or autoencoder_of(sources), info)
            options |= self.noise_options()
            data = ip.recipes.latent_diffusion(sources, space.sampling(flip=config.flip), **options)
        else:
            data = self._pixel_recipe(sources, **options)
        if "label" in info.fields and not self.takes_captions:
            require_classes(data, allow_unlabelled=True)
        return data

    def _has_only_captions(self, info: ip.Info) -> bool:
        """Returns whether captions are all there is to condition on, and the model is known to take them."""
        is_built_in = not (is_import_path(self.config.task) or is_import_path(self.config.model))
        return is_built_in and "label" not in info.fields and self.config.text.field in text.text_fields(info)

    @property
    def takes_captions(self) -> bool:
        return self.config.condition == "caption"

    def create_spec(self) -> dict[str, Any]:
        """Records the autoencoder and a few captions, so that the run can sample without its data."""
        spec: dict[str, Any] = {}
        sources = {split: self.data.eval(split).source for split in ("train", *self.data.eval_splits)}
        if holds_latents(self.data.info):
            spec["autoencoder"] = self.config.autoencoder or autoencoder_of(sources)
        if self.takes_captions:
            source = list(sources.values())[-1]
            ids = np.linspace(0, len(source) - 1, _COLUMNS).astype(int)
            spec["captions"] = text.first_captions(self, source, ids)
        return spec

    @functools.cached_property
    def _latent_space(self) -> LatentSpace:
        return LatentSpace(self.config.autoencoder or self.spec["autoencoder"], self.data.info)

    def other_inputs(self) -> dict[str, str]:
        inputs = text.text_digests(self) if self.takes_captions else {}
        if holds_latents(self.data.info):
            inputs["the autoencoder"] = self._latent_space.digest
        return inputs

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The (H, W, C) of what the model takes: an image, or its latent."""
        return latent_shape(self.data.info) if holds_latents(self.data.info) else self.image_shape

    def images(self, batch: Batch) -> jax.Array:
        return self._latent_space.decode(batch["image"]) if holds_latents(self.data.info) else batch["image"]

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        create = functools.partial(
            choose_model(self.config, self.run_context.code), self.input_shape, rngs=rngs
        )
        if not self.takes_captions:
            return create(self.num_classes)
        if is_import_path(self.config.model):
            return create(self.config.text.vocabulary_size)
        unet: Any = create(0)
        return models.CaptionedUNet(unet, text.create_text_encoder(self, unet.condition_size, rngs))

    def noise_options(self) -> dict[str, Any]:
        return {"schedule": self.config.schedule, "timesteps": self.config.timesteps}

    def unused_fields(self) -> dict[str, str]:
        unused = super().unused_fields()
        if self.takes_captions:
            unused |= text.unused_text_fields(self, has_encoder=not is_import_path(self.config.model))
        else:
            unused["text"] = "config.condition is not 'caption'"
        if not (self.num_classes or self.takes_captions):
            unused |= dict.fromkeys(["label_dropout", "sampler.guidance"], "the images have no labels")
        if holds_latents(self.data.info):
            unused |= dict.fromkeys(["image_size", "crop"], "latents keep the size that they were cached at")
        else:
            unused["autoencoder"] = "the data holds no latents. Cache them first with python -m train.latents"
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
        """Calls the model on "noisy", "t", and either "label" or "tokens" and "token_mask".

        Without labels, it gets the label `num_classes`.
        """
        noisy, time = batch["noisy"], batch["t"] / self.config.timesteps
        if self.takes_captions:
            condition = [batch["tokens"], batch["token_mask"]]
        else:
            condition = [batch["label"] if "label" in batch else jnp.full(len(noisy), self.num_classes)]
        return call_model(model, noisy, time, *condition, shape=noisy.shape, rngs=rngs, training=training)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        labels, t = batch.get("label"), batch["t"]
        # Guidance needs a model that also works without a class. The pipeline has dropped some captions.
        if training and labels is not None and not self.takes_captions:
            hidden = jax.random.bernoulli(rngs.labels(), self.config.label_dropout, labels.shape)
            batch = {**batch, "label": jnp.where(hidden, self.num_classes, labels)}
        velocity = self.velocity(model, batch, rngs, training)
        alpha, sigma = self._scales(t)
        return {
            "loss": _mean_squared(velocity - (alpha * batch["noise"] - sigma * batch["image"])),
            "mse": _mean_squared(self._clean(batch["noisy"], t, velocity) - batch["image"]),
        }

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        if captions := self.example_captions:
            chosen = [captions[number % len(captions)] for number in numbers]
            return Samples(self.sample_for_captions(model, key, chosen), None)
        labels = numbers % max(self.num_classes, 1)
        drawn = self._sample(model, key, {"label": labels}, {})
        return Samples(self.images({"image": drawn}), labels if self.num_classes else None)

    @property
    def example_captions(self) -> list[str] | None:
        return self.spec["captions"] if self.takes_captions else None

    def sample_for_captions(self, model: Any, key: jax.Array, captions: Sequence[str]) -> jax.Array:
        step = text.tokenize_step(self)
        drawn = self._sample(model, key, step.encode(captions), step.encode([""] * len(captions)))
        return self.images({"image": drawn})

    def _run_sampler(self, model: Any, key: jax.Array, condition: Batch, no_condition: Batch) -> jax.Array:
        """Draws an image or a latent for each row of `condition`, and guides it away from `no_condition`."""
        guidance = self.config.sampler.guidance

        def denoise(noisy: jax.Array, t: jax.Array) -> jax.Array:
            batch = {"noisy": hosts.split(noisy), "t": jnp.full(len(noisy), t)}
            clean = self.denoised(model, batch | condition)
            if (self.num_classes or self.takes_captions) and guidance != 1:
                clean += (guidance - 1) * (clean - self.denoised(model, batch | no_condition))
            return clean if holds_latents(self.data.info) else clean.clip(-1, 1)  # A latent has no bounds.

        return hosts.whole(self._ddim(denoise, key, len(next(iter(condition.values())))))

    def _ddim(self, denoise: Any, key: jax.Array, count: int) -> jax.Array:
        sampler, shape = self.config.sampler, (count, *self.input_shape)
        return models.ddim_sample(denoise, self._alpha_bars, key, shape, steps=sampler.steps, eta=sampler.eta)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        is_latent = holds_latents(self.data.info)
        rows = _LATENT_ROWS if is_latent else _ROWS
        images, labels = self.sample(model, jax.random.key(0), np.tile(np.arange(_COLUMNS), rows))
        texts = self.example_captions
        captions = list(map(wrapped, texts)) * rows if texts else self.captions(labels)
        samples = {"samples": contact_sheet(images, captions, columns=_COLUMNS)}
        return samples if is_latent else super().pictures(model, split, scores) | samples
