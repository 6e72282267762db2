"""A VAE, plain or autoencoding (Cemgil et al. 2020), on ColorMNIST or any images."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts as mesh
from train import models
from train.tasks import data as loading
from train.tasks import probes
from train.tasks.base import Batch, Samples, Scores, Task
from train.tasks.losses import require_classes
from train.tasks.pictures import side_by_side

_COLORS = 7
_DRIFT_ROUNDS = 10
_PROBE_EXAMPLES = 20_000


class Autoencoding(Task):
    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        data = ip.recipes.color_mnist(loading.sources(self.config), **loading.sizing(self.config), **options)
        if "label" in data.info.fields:
            require_classes(data)
        return data

    def unused_fields(self) -> dict[str, str]:
        return loading.unused_fields(self.config, self.data.info)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return models.VAE(self.image_shape, **self.config.vae, rngs=rngs)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        posterior = model.encode(batch["image"])
        z = posterior.sample(rngs.latents())
        logits = model.decode(z)
        log_likelihood, kl = bernoulli_log_likelihood(logits, batch["image"]), posterior.kl_to()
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
        """Probes are fitted on training examples, and scored on every example of each split."""
        info, targets = self.data.info, dict[str, tuple[str, int | None]]()
        if "label" in info.fields:
            targets["digit_accuracy"] = "label", info.num_classes
        if info.fields["image"].shape[-1] == 1:
            targets["color_accuracy"] = "color", _COLORS
        if not targets:
            return {}
        rows_of, most = functools.partial(_latent_rows, model), -(-_PROBE_EXAMPLES // self.config.batch_size)
        known = probes.collected(rows_of, self.data.eval("train"), most)
        fitted = {name: (probes.fitted(known, key, count), key) for name, (key, count) in targets.items()}
        held_out = {split: probes.collected(rows_of, self.data.eval(split)) for split in splits}
        return {
            split: {name: probes.accuracy(probe, rows, key) for name, (probe, key) in fitted.items()}
            for split, rows in held_out.items()
        }

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        return Samples(_drawn(model, jax.random.normal(key, (len(numbers), model.latents))), None)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        rebuilt = _drawn(model, _latent_rows(model, batch)["z"])
        return {
            "reconstructions": side_by_side({"input": self.images(batch), "rebuilt": rebuilt}),
            "samples": contact_sheet(self.sample(model, jax.random.key(0), np.arange(64)).images),
        }

    def images(self, batch: Batch) -> jax.Array:
        return 2 * batch["image"] - 1


def bernoulli_log_likelihood(logits: jax.Array, images: jax.Array) -> jax.Array:
    """In nats for each image, whose pixels are on 0 to 1."""
    return (images * logits - nnx.softplus(logits)).sum(axis=(1, 2, 3))


@jax.jit
def _drawn(model: Any, z: jax.Array) -> jax.Array:
    return mesh.whole(2 * nnx.sigmoid(model.decode(mesh.split(z))) - 1)


@jax.jit
def _latent_rows(model: Any, batch: Batch) -> Batch:
    kept: Batch = {key: batch[key] for key in ("label", "color", "mask") if key in batch}
    return {"z": model.encode(batch["image"]).mean, **kept}


def _drift(model: Any, start: jax.Array) -> jax.Array:
    """How far the latent mean moves when it is decoded and encoded again and again."""
    end = jax.lax.fori_loop(
        0, _DRIFT_ROUNDS, lambda _, z: model.encode(nnx.sigmoid(model.decode(z))).mean, start
    )
    return jnp.linalg.norm(end - start, axis=-1)
