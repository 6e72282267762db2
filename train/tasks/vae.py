"""The variational autoencoder task."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts, models
from train.tasks import probes
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.data import load_sources, resize_options, unused_data_fields
from train.tasks.losses import require_classes
from train.tasks.pictures import side_by_side

_COLORS = 7
_DRIFT_ROUNDS = 10
_PROBE_EXAMPLES = 20_000


class Autoencoding(Task):
    """Trains a VAE, plain or autoencoding (Cemgil et al. 2020), on ColorMNIST or any images."""

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        data = ip.recipes.color_mnist(load_sources(self.config), **resize_options(self.config), **options)
        if "label" in data.info.fields:
            require_classes(data)
        return data

    def unused_fields(self) -> dict[str, str]:
        return unused_data_fields(self.config, self.data)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return models.VAE(self.image_shape, **self.config.vae, rngs=rngs)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        posterior = model.encode(batch["image"])
        z = posterior.sample(rngs.latents())
        logits = model.decode(z)
        log_likelihood = bernoulli_log_likelihood(logits, batch["image"])
        kl = posterior.kl_to()
        elbo = log_likelihood - kl
        values = {"loss": -elbo, "elbo": elbo, "log_likelihood": log_likelihood, "kl": kl}
        if self.config.autoencoding:
            again = model.encode(jax.lax.stop_gradient(nnx.sigmoid(logits)))
            values["consistency"] = again.consistency_with(z, self.config.rho)
            values["loss"] -= values["consistency"]
        if not training:
            values["drift"] = _drift(model, posterior.mean)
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
        return Samples(_decode_images(model, jax.random.normal(key, (len(numbers), model.latents))), None)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        rebuilt = _decode_images(model, _latent_rows(model, batch)["z"])
        return {
            "reconstructions": side_by_side({"input": self.images(batch), "rebuilt": rebuilt}),
            "samples": contact_sheet(self.sample(model, jax.random.key(0), np.arange(64)).images),
        }

    def images(self, batch: Batch) -> jax.Array:
        return 2 * batch["image"] - 1


def bernoulli_log_likelihood(logits: jax.Array, images: jax.Array) -> jax.Array:
    """Returns each image's log-likelihood in nats. Its pixels must be on 0 to 1."""
    return (images * logits - nnx.softplus(logits)).sum(axis=(1, 2, 3))


@jax.jit
def _decode_images(model: Any, z: jax.Array) -> jax.Array:
    return hosts.whole(2 * nnx.sigmoid(model.decode(hosts.split(z))) - 1)


@jax.jit
def _latent_rows(model: Any, batch: Batch) -> Batch:
    kept: Batch = {key: batch[key] for key in ("label", "color", "mask") if key in batch}
    return {"z": model.encode(batch["image"]).mean, **kept}


def _drift(model: Any, start: jax.Array) -> jax.Array:
    """Returns how far the latent mean moves when it is decoded and encoded again and again."""
    end = jax.lax.fori_loop(
        0, _DRIFT_ROUNDS, lambda _, z: model.encode(nnx.sigmoid(model.decode(z))).mean, start
    )
    return jnp.linalg.norm(end - start, axis=-1)
