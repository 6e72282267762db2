"""Fine-tuning a pretrained ResNet."""

from typing import Any

import jax
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from train.tasks import loading, policies
from train.tasks.architectures import models
from train.tasks.base import Batch, Scores
from train.tasks.classification import Classification
from train.tasks.pictures import confusion_matrix

_MOST_CLASSES_IN_MATRIX = 200


class Transfer(Classification):
    path_fields = ("pretrained",)

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        sources = loading.sources(self.config, ip.recipes.transfer_splits(self.config.dataset))
        options["policy"] = policies.policy(self.config)
        return ip.recipes.transfer(sources, per_class=self._per_class(), **self.config.pipeline, **options)

    def _per_class(self) -> int | None:
        """The few-shot default is for benchmarks. Somebody's own photos are all used, unless they say."""
        config = self.config
        takes_default = config.per_class is None and ip.recipes.transfer_splits(config.dataset)
        return (config.benchmark_per_class if takes_default else config.per_class) or None

    def unused_fields(self) -> dict[str, str]:
        config, unused = self.config, super().unused_fields()
        is_benchmark = bool(ip.recipes.transfer_splits(config.dataset))
        if config.per_class is not None or not is_benchmark:
            unused["benchmark_per_class"] = (
                "per_class is set" if is_benchmark else "this is no small benchmark"
            )
        if not self._per_class():
            unused["pipeline.subset_seed"] = "every example is used"
        if not any(isinstance(step, ip.mixup) for step in self.data.train.transform.steps):
            unused["pipeline.mixup_per_example"] = "mixup_alpha is 0"
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return models.ResNet((*self.image_shape[:2], 3), self.loss.outputs, **self.config.resnet, rngs=rngs)

    def load_starting_weights(self, model: Any) -> None:
        models.load_pretrained(model, self.config.pretrained, head=False)

    def inputs(self, batch: Batch) -> jax.Array:
        """Gray images broadcast to the three channels that the weights expect."""
        mean, std = np.array([models.IMAGENET_MEAN, models.IMAGENET_STD], np.float32)
        return ((batch["image"] + 1) / 2 - mean) / std

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        if self.config.freeze_batch_norm:  # a few small batches would spoil ImageNet's statistics
            model.eval()
        return super().score(model, batch, rngs, training=training)

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        if self.answers != "class":
            return super().summarize(rows)
        names = self.class_names or []
        counts = np.zeros((len(names), len(names)), int)
        np.add.at(counts, (rows["truth"], rows["guess"]), 1)
        by_class = {name: counts[n, n] / counts[n].sum() for n, name in enumerate(names) if counts[n].any()}
        matrix = {"confusion": counts.tolist()} if len(names) <= _MOST_CLASSES_IN_MATRIX else {}
        return {"class_accuracy": {name: float(share) for name, share in by_class.items()}, **matrix}

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        pictures = super().pictures(model, split, scores)
        if "confusion" in scores:
            pictures["confusion"] = confusion_matrix(np.array(scores["confusion"]), self.class_names or [])
        return pictures
