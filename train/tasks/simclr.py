"""The SimCLR task (Chen et al. 2020)."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from train import hosts, models
from train.tasks import probes
from train.tasks.base import Batch, Scores, Task
from train.tasks.data import load_sources, unused_data_fields
from train.tasks.losses import require_classes
from train.tasks.model_choice import choose_model, unused_model_fields
from train.tasks.pictures import side_by_side


class SimCLR(Task):
    """Trains an image encoder with SimCLR's contrastive loss. Its name in a config is `simclr`.

    The encoder learns to tell which two views show the same image (Chen et al. 2020). The loss compares all
    views in the global batch, so `accumulation_steps` must be 1. A finished run does not predict or export.
    Use `run.model.features(images)` to get the representation of images from -1 to 1.

    **Your own model** is the encoder, and the task adds the projection head. It is created with a
    `num_classes` of 1. It is called as `model.features(images)`, with no other arguments, and returns an
    array of shape `(B, size)`.

    **Metrics.**

    - `loss` is the contrastive loss.
    - `twin_accuracy` is how often the view that is most similar to a view, within its batch, is the other
      view of the same image.
    - `probe_accuracy` is the accuracy of logistic regression on the encoder's features, fitted on
      `probe_examples` training examples. It needs labels.
    - `untrained_probe_accuracy` is the same for an untrained encoder, as a baseline. It is reported only for
      `test`.

    **Pictures.** `views.png` shows the two views of some images.
    """

    data: Any
    num_classes = 0

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        if self.config.accumulation_steps > 1:
            raise ValueError(
                "The contrastive loss compares the whole batch. Set config.accumulation_steps to 1."
            )
        config = self.config
        options |= {"image_size": config.image_size, "antialias": config.antialias}
        data = ip.recipes.contrastive(load_sources(config), **config.pipeline, **options)
        if "label" in data.info.fields:
            require_classes(data)
        return data

    def unused_fields(self) -> dict[str, str]:
        unused = unused_model_fields(self.config) | unused_data_fields(self.config, self.data)
        if "label" not in self.data.info.fields:
            unused["probe_examples"] = "the images have no labels to fit a probe to"
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        encoder = choose_model(self.config, self.run_context.code)(self.image_shape, 1, rngs=rngs)
        return models.Projected(encoder, self.image_shape, **self.config.projection, rngs=rngs)

    def images(self, batch: Batch) -> jax.Array:
        return batch["views"][:, 0]

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Scores how well each view picks out its twin among all the views of the global batch."""
        vectors = model(batch["views"].reshape(-1, *batch["views"].shape[2:]))
        rows = jnp.arange(len(vectors))
        twins = rows ^ 1  # An image's two views are neighbours.
        is_real = batch.get("mask", batch["id"] >= 0).repeat(2)
        is_twin = twins[:, None] == rows
        is_candidate = (rows[:, None] != rows) & is_real
        logits = jnp.where(is_candidate | is_twin, vectors @ vectors.T / self.config.temperature, -jnp.inf)
        loss = nnx.logsumexp(logits, axis=1) - logits.sum(axis=1, where=is_twin)
        values = {"loss": loss, "twin_accuracy": logits.argmax(axis=1) == twins}
        return {name: each.reshape(-1, 2).mean(axis=1) for name, each in values.items()}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Scores a linear probe. The test split also gets that of an untrained encoder, as a baseline."""
        if "label" not in self.data.info.fields:
            return {}
        accuracies = self._probe_accuracies(model, splits)
        scores = {split: {"probe_accuracy": accuracy} for split, accuracy in accuracies.items()}
        if "test" in splits:
            create = jax.jit(self.create_model, out_shardings=hosts.replicated())
            untrained = create(nnx.Rngs(self.config.seed % 2**32))
            untrained.eval()
            scores["test"]["untrained_probe_accuracy"] = self._probe_accuracies(untrained, ["test"])["test"]
        return scores

    def _probe_accuracies(self, model: Any, splits: Sequence[str]) -> dict[str, float]:
        encode = functools.partial(_feature_rows, model)
        max_batches = math.ceil(self.config.probe_examples / self.config.batch_size)
        train = probes.collect_features(encode, self.data.plain("train"), max_batches)
        probe = probes.fit_classifier(train, "label", self.data.info.num_classes)
        return {
            split: probes.accuracy(probe, probes.collect_features(encode, self.data.plain(split)), "label")
            for split in splits
        }

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        views = self.examples_to_draw(split)["views"]
        return {"views": side_by_side({"view": views[:, 0], "its twin": views[:, 1]})}


@jax.jit
def _feature_rows(model: Any, batch: Batch) -> Batch:
    z = model.features(batch["image"]).astype(jnp.float32)
    return {"z": z, "label": batch["label"], "mask": batch["mask"] & (batch["label"] >= 0)}
