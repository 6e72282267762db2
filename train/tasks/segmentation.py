"""The semantic segmentation task."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import painted
from train import hosts
from train.tasks.base import Batch, Scores, Task
from train.tasks.data import load_sources, unused_data_fields
from train.tasks.model_choice import call_model, choose_model, unused_model_fields
from train.tasks.pictures import side_by_side

_UNLABELLED = 255
_EXAMPLES_IN_PICTURE = 12


class Segmentation(Task):
    """Trains a model to assign a class to each pixel. Its name in a config is `segmentation`.

    The loss is cross-entropy over the labelled pixels. Pixels with the label 255 are ignored. Rare classes
    get more weight: a class's weight is proportional to its fraction of the training pixels, raised to the
    power `-class_balance`.

    **Your own model** is called as `model(images)`, at any height and width. It returns logits of shape
    `(B, H, W, num_classes)`.

    **Metrics.** Apart from `loss`, these are computed over all labelled pixels of a split. If most images are
    larger than `pipeline.short_side`, they are scored at that size.

    - `class_iou` is the intersection over union of each class. A class that is neither present nor predicted
      is left out.
    - `mean_iou`, the main metric, is the mean of those.
    - `pixel_accuracy` is the fraction of pixels that get the right class.

    **Pictures.** `masks.png` shows images beside their true and predicted label maps.
    """

    answers = "label_map"
    headline = "mean_iou"
    data: Any

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config = self.config
        jitter = config.jitter
        sources = load_sources(config, roles={config.mask: "label_map"} if config.mask else None)
        augment = ip.color_jitter(brightness=jitter, contrast=jitter, saturation=jitter) if jitter else None
        return ip.recipes.segmentation(
            sources, augment=augment, antialias=config.antialias, **config.pipeline, **options
        )

    def create_spec(self) -> dict[str, Any]:
        counts = self.data.pixel_counts
        shares = np.maximum(counts / max(counts.sum(), 1), 1e-6)
        weights = shares**-self.config.class_balance
        return {"field": self.data.field, "class_weights": weights / (weights * shares).sum()}

    @property
    def class_weights(self) -> np.ndarray:
        return np.array(self.spec["class_weights"], np.float32)

    @functools.cached_property
    def num_classes(self) -> int:
        return len(self.class_weights)

    def unused_fields(self) -> dict[str, str]:
        return unused_model_fields(self.config) | unused_data_fields(self.config, self.data)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return choose_model(self.config, self.run_context.code)(self.image_shape, self.num_classes, rngs=rngs)

    def _logits(self, model: Any, batch: Batch, rngs: nnx.Rngs | None, training: bool) -> jax.Array:
        images = batch["image"]
        return call_model(
            model, images, shape=(*images.shape[:3], self.num_classes), rngs=rngs, training=training
        )

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        logits = self._logits(model, batch, rngs, training)
        classes = jnp.arange(self.num_classes)
        labels = batch[self.spec["field"]].reshape(*logits.shape[:3], 1)
        truth = (labels == classes) & (labels != _UNLABELLED)
        losses = -(nnx.log_softmax(logits) * truth * self.class_weights).sum(axis=(1, 2, 3))
        values = {"loss": losses / jnp.maximum(truth.sum(axis=(1, 2, 3)), 1)}
        if training:
            return values
        guess = (logits.argmax(axis=-1, keepdims=True) == classes) & truth.any(axis=-1, keepdims=True)
        areas = {"truth": truth, "guess": guess, "both": truth & guess}
        return values | {name: area.sum(axis=(1, 2)) for name, area in areas.items()}

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Scores all of a split's labelled pixels. A class that is never present or predicted has no IoU."""
        truth, guess, both = (rows[name].sum(axis=0, dtype=np.int64) for name in ("truth", "guess", "both"))
        areas = zip(self.class_names or [], both, truth + guess - both, strict=True)
        by_class = {name: float(shared / union) for name, shared, union in areas if union}
        return {
            "mean_iou": float(np.mean(list(by_class.values()) or np.nan)),
            "pixel_accuracy": float(both.sum() / max(truth.sum(), 1)),
            "class_iou": by_class,
        }

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        return self._logits(model, batch, None, training=False).argmax(axis=-1)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = {name: rows[:_EXAMPLES_IN_PICTURE] for name, rows in self.examples_to_draw(split).items()}
        images = batch["image"]
        guess = hosts.to_host(jax.jit(self.predict)(model, batch))
        versions = {"image": painted(images), "truth": painted(images, batch[self.spec["field"]])}
        return {"masks": side_by_side(versions | {"answer": painted(images, guess)}, max_columns=6)}
