"""SimCLR (Chen et al. 2020): telling which view belongs with which, judged by a linear probe."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from train import hosts as mesh
from train import models
from train.tasks import classification as architectures
from train.tasks import data as loading
from train.tasks import probes
from train.tasks.base import Batch, Scores, Task
from train.tasks.losses import require_classes
from train.tasks.pictures import side_by_side


class SimCLR(Task):
    data: Any

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        if self.config.accumulation_steps > 1:
            raise ValueError(
                "The contrastive loss compares the whole batch. Set config.accumulation_steps to 1."
            )
        sources = loading.sources(self.config)
        data = ip.recipes.contrastive(
            sources, image_size=self.config.image_size, **self.config.pipeline, **options
        )
        if "label" in data.info.fields:
            require_classes(data)
        return data

    def unused_fields(self) -> dict[str, str]:
        unused = architectures.unused_fields(self.config) | loading.unused_fields(self.config, self.data.info)
        if "label" not in self.data.info.fields:
            unused["probe_examples"] = "the images have no labels to fit a probe to"
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        encoder = architectures.classifier(self.config, self.run_context.code)(self.image_shape, 1, rngs=rngs)
        return models.Projected(encoder, self.image_shape, **self.config.projection, rngs=rngs)

    def images(self, batch: Batch) -> jax.Array:
        return batch["views"][:, 0]

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Each view must pick out its twin among all the others of the batch, on every device."""
        vectors = model(batch["views"].reshape(-1, *batch["views"].shape[2:]))
        places, is_real = jnp.arange(len(vectors)), batch.get("mask", batch["id"] >= 0).repeat(2)
        is_twin, is_candidate = places[:, None] ^ 1 == places, (places[:, None] != places) & is_real
        logits = jnp.where(is_candidate | is_twin, vectors @ vectors.T / self.config.temperature, -jnp.inf)
        loss = nnx.logsumexp(logits, axis=1) - logits.sum(axis=1, where=is_twin)
        values = {"loss": loss, "twin_accuracy": logits.argmax(axis=1) == places ^ 1}
        return {name: each.reshape(-1, 2).mean(axis=1) for name, each in values.items()}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """The test split also gets the probe of an untrained encoder, which is the score to beat."""
        if "label" not in self.data.info.fields:
            return {}
        scores = {split: {"probe_accuracy": share} for split, share in self._probed(model, splits).items()}
        if "test" in splits:
            untrained = jax.jit(self.create_model, out_shardings=mesh.replicated())(
                nnx.Rngs(self.config.seed % 2**32)
            )
            untrained.eval()
            scores["test"]["untrained_probe_accuracy"] = self._probed(untrained, ["test"])["test"]
        return scores

    def _probed(self, model: Any, splits: Sequence[str]) -> dict[str, float]:
        rows_of, most = (
            functools.partial(_feature_rows, model),
            -(-self.config.probe_examples // self.config.batch_size),
        )
        known = probes.collected(rows_of, self.data.plain("train"), most)
        probe = probes.fitted(known, "label", self.data.info.num_classes)
        return {
            x: probes.accuracy(probe, probes.collected(rows_of, self.data.plain(x)), "label") for x in splits
        }

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        views = self.examples_to_draw(split)["views"]
        return {"views": side_by_side({"view": views[:, 0], "its twin": views[:, 1]})}


@jax.jit
def _feature_rows(model: Any, batch: Batch) -> Batch:
    z = model.features(batch["image"]).astype(jnp.float32)
    return {"z": z, "label": batch["label"], "mask": batch["mask"] & (batch["label"] >= 0)}
