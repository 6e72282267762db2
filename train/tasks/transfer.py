"""The task that transfers a pretrained ResNet or Vision Transformer to new data."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from train import models
from train.cluster import counted
from train.tasks import probes
from train.tasks.base import Batch, Scores
from train.tasks.classification import Classification
from train.tasks.data import load_sources
from train.tasks.pictures import confusion_matrix

_MAX_CLASSES_IN_MATRIX = 200
_PROBE_PRIOR = 1.0  # The probe's weight decay is this, divided by the number of examples.
_RESNET_RESIZE = 160
# The config fields that have no effect unless the run takes steps.
_FINE_TUNING_FIELDS = (
    "optimizer",
    "policy",
    "order",
    "seed",
    "label_smoothing",
    "ema_decay",
    "freeze_batch_norm",
    "pipeline.mixup_alpha",
    "pipeline.mixup_per_example",
)

_log = logging.getLogger(__name__)


class Transfer(Classification):
    """Fits a linear probe to a pretrained model, fine-tunes the model, or does both in turn.

    Attributes:
        vit: A Vision Transformer's sizes and pixel scale, or None for a ResNet.
    """

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.starts_fitted = config.probe
        self.vit = self.spec.get("vit")

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Chooses by the backbone: a ResNet is fine-tuned, and a ViT gets a probe on bicubic images.

        A ViT that is fine-tuned gets a lower learning rate than a ResNet.
        """
        backbone = config.backbone or (saved["backbone"] if saved else models.backbone_of(config.pretrained))
        is_vit = backbone == "vit"
        probe = is_vit if config.probe is None else config.probe
        has_small_crops = 0 < (config.pipeline.crop_size or 0) <= _RESNET_RESIZE
        return super().derive_fields(config, saved) | {
            "backbone": backbone,
            "probe": probe,
            "num_steps": 0 if probe else 150,
            "optimizer.learning_rate": 1e-5 if is_vit else 5e-5,
            "pipeline.method": "bicubic" if is_vit else "bilinear",
            "pipeline.resize_size": _RESNET_RESIZE if has_small_crops and not is_vit else None,
        }

    def create_spec(self) -> dict[str, Any]:
        """Adds a ViT's sizes and pixel scale, so that a finished run does without the hub."""
        vit = models.vit_settings(self.config.pretrained) if self.config.backbone == "vit" else None
        return super().create_spec() | {"vit": vit}

    def other_inputs(self) -> dict[str, str]:
        """Returns the weights' digest. A resumed run does not need them, so it checks only local ones."""
        weights = self.config.pretrained
        if self.run_context.is_new or Path(weights).expanduser().exists():
            return {"the pretrained weights": models.weights_digest(weights)}
        return {}

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        sources = load_sources(self.config, ip.recipes.transfer_splits(self.config.dataset))
        options |= {"per_class": self._per_class(), "policy": self.policy()}
        options["antialias"] = self.config.antialias
        return ip.recipes.transfer(sources, **self.config.pipeline, **options)

    def _per_class(self) -> int | None:
        """Returns how many examples of each class to use. Only benchmarks are few-shot by default."""
        config = self.config
        takes_default = config.per_class is None and ip.recipes.transfer_splits(config.dataset)
        return (config.benchmark_per_class if takes_default else config.per_class) or None

    def unused_fields(self) -> dict[str, str]:
        config = self.config
        unused = super().unused_fields()
        is_benchmark = bool(ip.recipes.transfer_splits(config.dataset))
        if not is_benchmark:
            unused["benchmark_per_class"] = "this is no small benchmark"
        elif config.per_class is not None:
            unused["benchmark_per_class"] = "per_class is set"
        if not self._per_class():
            unused["pipeline.subset_seed"] = "every example is used"
        if not any(isinstance(step, ip.mixup) for step in self.data.train.transform.steps):
            unused["pipeline.mixup_per_example"] = "mixup_alpha is 0"
        if self.vit:
            unused |= dict.fromkeys(["resnet", "freeze_batch_norm"], "config.backbone is vit")
        if not config.num_steps:
            # Without a crop_size, resize_size decides the size that the probe sees.
            resizing = ["pipeline.resize_size"] if config.pipeline.crop_size else []
            reason = "a probe takes no steps. To fine-tune, set num_steps"
            unused |= dict.fromkeys([*_FINE_TUNING_FIELDS, *resizing], reason)
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        shape = (*self.image_shape[:2], 3)
        if self.vit:
            return models.ClassTokenViT(shape, self.loss.outputs, **self.vit["arguments"], rngs=rngs)
        return models.ResNet(shape, self.loss.outputs, **self.config.resnet, rngs=rngs)

    def load_starting_weights(self, model: Any) -> None:
        models.load_pretrained(model, self.config.pretrained, head=False, antialias=True)

    def start_from_data(self, model: Any) -> None:
        """Fits the head as a linear probe. Each training image's features are computed once."""
        if not self.starts_fitted:
            return
        model.eval()
        batches = self.data.eval("train")
        encode = functools.partial(jax.jit(self._features), model)
        _log.info("Fitting a linear probe to the features of %s images.", f"{len(batches.source):,}")
        rows = probes.collect_features(encode, counted(batches, "Features"))
        weight_decay = _PROBE_PRIOR / len(batches.source)
        probe = probes.fit_probe(
            rows["z"], rows["label"], rows["mask"], self.loss.outputs, self._errors, weight_decay
        )
        probe = jax.device_get(probe)
        model.head.kernel.set_value(probe.kernel)
        model.head.bias.set_value(probe.bias)

    def _features(self, model: Any, batch: Batch) -> Batch:
        features = model.features(self.inputs(batch)).astype(np.float32)
        return {"z": features, "label": batch["label"], "mask": batch["mask"]}

    def _errors(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.score(outputs, labels, 0.0)["loss"]

    def inputs(self, batch: Batch) -> jax.Array:
        """Scales pixels as the weights expect. Gray images broadcast to three channels."""
        scale = self.vit or {"mean": models.IMAGENET_MEAN, "std": models.IMAGENET_STD}
        mean, std = np.array([scale["mean"], scale["std"]], np.float32)
        return ((batch["image"] + 1) / 2 - mean) / std

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        if self.config.freeze_batch_norm:  # A few small batches would spoil ImageNet's statistics.
            model.eval()
        return super().score(model, batch, rngs, training=training)

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        if self.answers != "class":
            return super().summarize(rows)
        names = self.class_names or []
        counts = np.zeros((len(names), len(names)), int)
        np.add.at(counts, (rows["truth"], rows["guess"]), 1)
        totals = counts.sum(axis=1)
        accuracies = {name: float(counts[n, n] / totals[n]) for n, name in enumerate(names) if totals[n]}
        scores: Scores = {"class_accuracy": accuracies}
        if len(names) <= _MAX_CLASSES_IN_MATRIX:
            scores["confusion"] = counts.tolist()
        return scores

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        pictures = super().pictures(model, split, scores)
        if "confusion" in scores:
            pictures["confusion"] = confusion_matrix(np.array(scores["confusion"]), self.class_names or [])
        return pictures
