"""The variational autoencoder task."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts, models
from train.errors import RunError
from train.tasks import probes
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.data import load_sources, resize_options, unused_data_fields
from train.tasks.losses import require_classes
from train.tasks.model_choice import call_model, choose_model, unused_model_fields, usual_arguments
from train.tasks.pictures import side_by_side

_COLORS = 7
_DRIFT_ROUNDS = 10
_PROBE_EXAMPLES = 20_000


class Autoencoding(Task):
    """Trains a variational autoencoder (VAE). Its name in a config is `vae`.

    Gray images are painted in one of seven colours, as in ColorMNIST. With `autoencoding=True`, the loss also
    has the consistency term of the autoencoding VAE (Cemgil et al. 2020).

    **Your own model** is created without `num_classes`, and needs two methods. Each may declare the same
    optional arguments as a `__call__`.

    - `encode(images)` takes pixels from 0 to 1. It returns a tuple of the mean and the log variance, each of
      shape `(B, latents)`.
    - `decode(latents)` returns a logit for each pixel, with the shape of the images.

    **Metrics.**

    - `elbo` is `log_likelihood` minus `kl`, in nats per image, with Bernoulli pixels. `loss` is its negative.
    - `consistency` is the extra term of the autoencoding VAE, which is subtracted from `loss`.
    - `drift` is the distance that the latent mean moves in ten rounds of decoding and encoding.
    - `digit_accuracy` and `color_accuracy` measure how well logistic regression predicts the label and the
      colour from the latent mean. It is fitted on 20,000 training examples. The first needs labels, and the
      second needs gray images.
    - `--mode=eval` also reports a Fréchet distance.

    **Pictures.** `reconstructions.png` shows images beside their reconstructions, and `samples.png` shows 64
    samples from the prior.
    """

    num_classes = 0

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        data = ip.recipes.color_mnist(load_sources(self.config), **resize_options(self.config), **options)
        if "label" in data.info.fields:
            require_classes(data)
        return data

    def unused_fields(self) -> dict[str, str]:
        return unused_model_fields(self.config) | unused_data_fields(self.config, self.data)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        model = choose_model(self.config, self.run_context.code)(self.image_shape, rngs=rngs)
        if not (hasattr(model, "encode") and hasattr(model, "decode")):
            raise ValueError(f"Give {self.config.model} the methods encode(images) and decode(latents).")
        return model

    def _decode(
        self, model: Any, z: jax.Array, rngs: nnx.Rngs | None = None, training: bool = False
    ) -> jax.Array:
        """Returns each pixel's logit."""
        return call_model(model.decode, z, shape=(len(z), *self.image_shape), rngs=rngs, training=training)

    @functools.cached_property
    def _draw(self) -> Callable[[Any, jax.Array], jax.Array]:
        """A compiled function from a model and latents to images on -1 to 1."""
        return jax.jit(lambda model, z: hosts.whole(2 * nnx.sigmoid(self._decode(model, hosts.split(z))) - 1))

    def _drift(self, model: Any, start: jax.Array) -> jax.Array:
        """Returns how far the latent mean moves when it is decoded and encoded again and again."""
        end = jax.lax.fori_loop(
            0, _DRIFT_ROUNDS, lambda _, z: _encode(model, nnx.sigmoid(self._decode(model, z))).mean, start
        )
        return jnp.linalg.norm(end - start, axis=-1)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        posterior = _encode(model, batch["image"], rngs, training)
        z = posterior.sample(rngs.latents())
        logits = self._decode(model, z, rngs, training)
        log_likelihood = bernoulli_log_likelihood(logits, batch["image"])
        kl = posterior.kl_to()
        elbo = log_likelihood - kl
        values = {"loss": -elbo, "elbo": elbo, "log_likelihood": log_likelihood, "kl": kl}
        if self.config.autoencoding:
            again = _encode(model, jax.lax.stop_gradient(nnx.sigmoid(logits)), rngs, training)
            values["consistency"] = again.consistency_with(z, self.config.rho)
            values["loss"] -= values["consistency"]
        if not training:
            values["drift"] = self._drift(model, posterior.mean)
        return values

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Fits probes to the latents of training examples, and scores them on all of each split."""
        info = self.data.info
        targets: dict[str, tuple[str, int | None]] = {}  # Each metric's field and number of classes.
        if "label" in info.fields:
            targets["digit_accuracy"] = "label", info.num_classes
        if info.fields["image"].shape[-1] == 1:
            targets["color_accuracy"] = "color", _COLORS
        if not targets:
            return {}
        encode = functools.partial(_latent_rows, model)
        max_batches = math.ceil(_PROBE_EXAMPLES / self.config.batch_size)
        train = probes.collect_features(encode, self.data.eval("train"), max_batches)
        fitted = {name: probes.fit_classifier(train, *target) for name, target in targets.items()}
        held_out = {split: probes.collect_features(encode, self.data.eval(split)) for split in splits}
        return {
            split: {name: probes.accuracy(fitted[name], rows, key) for name, (key, _) in targets.items()}
            for split, rows in held_out.items()
        }

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        images = jax.ShapeDtypeStruct((len(numbers), *self.image_shape), jnp.float32)
        latents = jax.eval_shape(_encode, model, images).mean
        return Samples(self._draw(model, jax.random.normal(key, latents.shape)), None)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        rebuilt = self._draw(model, _latent_rows(model, batch)["z"])
        return {
            "reconstructions": side_by_side({"input": self.images(batch), "rebuilt": rebuilt}),
            "samples": contact_sheet(self.sample(model, jax.random.key(0), np.arange(64)).images),
        }

    def images(self, batch: Batch) -> jax.Array:
        return 2 * batch["image"] - 1


def bernoulli_log_likelihood(logits: jax.Array, images: jax.Array) -> jax.Array:
    """Returns each image's log-likelihood in nats. Its pixels must be on 0 to 1."""
    return (images * logits - nnx.softplus(logits)).sum(axis=(1, 2, 3))


def _encode(
    model: Any, images: jax.Array, rngs: nnx.Rngs | None = None, training: bool = False
) -> models.Gaussian:
    """Returns the posterior of each image's latents."""
    result = model.encode(images, **usual_arguments(model.encode, rngs, training))
    shapes = [jnp.shape(each) for each in result] if isinstance(result, tuple) else []
    if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 2:
        raise RunError("The model's encode must return a mean and a log variance, of shape (batch, latents).")
    return models.Gaussian(*(each.astype(jnp.float32) for each in result))


@jax.jit
def _latent_rows(model: Any, batch: Batch) -> Batch:
    kept: Batch = {key: batch[key] for key in ("label", "color", "mask") if key in batch}
    return {"z": _encode(model, batch["image"]).mean, **kept}
