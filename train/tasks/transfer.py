"""Transfer from a pretrained ResNet or Vision Transformer: a linear probe, fine-tuning, or both in turn."""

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
from train.tasks import data as loading
from train.tasks import probes
from train.tasks.base import Batch, Scores
from train.tasks.classification import Classification
from train.tasks.pictures import confusion_matrix

_MOST_CLASSES_IN_MATRIX = 200
_PROBE_PRIOR = 1.0  # its weight decay, times the number of examples
_OF_STEPS_ALONE: tuple[str, ...] = ("optimizer", "policy", "order", "seed", "label_smoothing", "ema_decay")
_OF_STEPS_ALONE += ("freeze_batch_norm", "pipeline.mixup_alpha", "pipeline.mixup_per_example")
_RESNET_RESIZE = 160

_log = logging.getLogger(__name__)


class Transfer(Classification):
    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.starts_fitted = config.probe
        self.vit = self.spec.get("vit")

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """A ResNet is fine-tuned. A ViT gets a probe, or else gentler fine-tuning, on bicubic images."""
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
        """A resumed run does not need the weights, so it checks only those that are on a disk."""
        weights = self.config.pretrained
        if self.run_context.is_new or Path(weights).expanduser().exists():
            return {"the pretrained weights": models.weights_digest(weights)}
        return {}

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        sources = loading.sources(self.config, ip.recipes.transfer_splits(self.config.dataset))
        options |= {"per_class": self._per_class(), "policy": self.policy()}
        return ip.recipes.transfer(sources, **self.config.pipeline, **options)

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
        if self.vit:
            unused |= dict.fromkeys(["resnet", "freeze_batch_norm"], "config.backbone is vit")
        if not config.num_steps:
            # Without a crop_size, resize_size decides the size that the probe sees.
            resizing = ["pipeline.resize_size"] if config.pipeline.crop_size else []
            reason = "a probe takes no steps. To fine-tune, set num_steps"
            unused |= dict.fromkeys([*_OF_STEPS_ALONE, *resizing], reason)
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        sizes = (*self.image_shape[:2], 3), self.loss.outputs
        if self.vit:
            return models.ClassTokenViT(*sizes, **self.vit["arguments"], rngs=rngs)
        return models.ResNet(*sizes, **self.config.resnet, rngs=rngs)

    def load_starting_weights(self, model: Any) -> None:
        models.load_pretrained(model, self.config.pretrained, head=False, antialias=True)

    def start_from_data(self, model: Any) -> None:
        """The probe: the head that suits the features of the training images, each computed once."""
        if not self.starts_fitted:
            return
        model.eval()
        batches, rows_of = self.data.eval("train"), functools.partial(jax.jit(self._features), model)
        _log.info("Fitting a linear probe to the features of %s images.", f"{len(batches.source):,}")
        rows = probes.collected(rows_of, counted(batches, "Features"))
        arguments = self.loss.outputs, self._errors, _PROBE_PRIOR / len(batches.source)
        probe = jax.device_get(probes.fit_probe(rows["z"], rows["label"], rows["mask"], *arguments))
        model.head.kernel.set_value(probe.kernel)
        model.head.bias.set_value(probe.bias)

    def _features(self, model: Any, batch: Batch) -> Batch:
        features = model.features(self.inputs(batch)).astype(np.float32)
        return {"z": features, "label": batch["label"], "mask": batch["mask"]}

    def _errors(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.score(outputs, labels, 0.0)["loss"]

    def inputs(self, batch: Batch) -> jax.Array:
        """Gray images broadcast to the three channels that the weights expect."""
        scale = self.vit or {"mean": models.IMAGENET_MEAN, "std": models.IMAGENET_STD}
        mean, std = np.array([scale["mean"], scale["std"]], np.float32)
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
