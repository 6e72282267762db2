"""Image classification."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import NAMES, contact_sheet
from train.machines import mesh
from train.tasks import loading
from train.tasks.architectures import CLASSIFIERS, classifier
from train.tasks.base import Batch, Scores, Task
from train.tasks.targets import require_classes


class Classification(Task):
    label_key = "label"
    _takes_photo_crops = False
    free_fields: tuple[str, ...] = loading.FREE_FIELDS

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        if type(self).score.__module__.startswith("train.tasks."):  # a subclass may bring another loss
            require_classes(self.data, rows_too=True)

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, augment = self.config, None
        splits = {
            name: config.splits[name] for name in ("train", "validation", "test") if config.splits[name]
        }
        sources = loading.sources(
            config, splits if config.dataset in NAMES else None
        )  # a folder has its own splits
        self._takes_photo_crops = config.image_size is not None or sources.are_photos
        if not self._takes_photo_crops:
            side = max(sources.image_shape[:2])
            if config.augment.shift >= side or config.augment.cutout >= 2 * side:
                raise ValueError(
                    f"config.augment's shift or cutout would blank images of {side} pixels. Lower it."
                )
            steps: list[ip.Transform] = [ip.random_crop(sources.image_shape[:2], pad=config.augment.shift)]
            steps += [ip.random_flip()] if config.augment.flip else []
            augment = ip.chain(*steps, *([ip.cutout(config.augment.cutout)] if config.augment.cutout else []))
        return ip.recipes.classification(sources, augment=augment, image_size=config.image_size, **options)

    def unused_fields(self) -> dict[str, str]:
        config, unused = self.config, dict[str, str]()
        if "model" in config:
            others = {*CLASSIFIERS, "model_args"} - {
                config.model if config.model in CLASSIFIERS else "model_args"
            }
            unused |= dict.fromkeys(others, f"config.model is {config.model}")
        if config.dataset not in NAMES:
            unused["splits"] = f"{config.dataset} has splits of its own"
        if self._takes_photo_crops:
            unused["augment"] = (
                "photos, and any images with an image_size, get a random resized crop and a flip"
            )
        return unused | loading.unused_fields(config, self.data.info)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return classifier(self.config)(self.input_shape(), self.data.info.num_classes, rngs=rngs)

    def input_shape(self) -> tuple[int, ...]:
        return self.image_shape

    def inputs(self, batch: Batch) -> jax.Array:
        return batch["image"]

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        logits, labels = model(self.inputs(batch), rngs), batch[self.label_key]
        targets = labels.astype(jnp.float32) if labels.ndim == 2 else jax.nn.one_hot(labels, logits.shape[-1])
        truth, guess = labels.argmax(axis=-1) if labels.ndim == 2 else labels, logits.argmax(axis=-1)
        if training:  # a row with no label keeps its zeros, and so has no loss
            smooth = optax.smooth_labels(targets, self.config.label_smoothing)
            targets = jnp.where(truth[:, None] < 0, 0, smooth)
        loss = optax.softmax_cross_entropy(logits, targets)
        return {
            "loss": loss,
            "accuracy": (guess == truth).astype(jnp.float32),
            "truth": truth,
            "guess": guess,
        }

    def predictor(self, model: Any) -> Callable[[Batch], np.ndarray]:
        return lambda batch: mesh.to_host(_probabilities(model, self.inputs(batch)))

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        labels = batch[self.label_key]
        truths = self.captions(labels.argmax(axis=-1) if labels.ndim == 2 else labels)
        pairs = zip(
            self.captions(self.predictor(model)(batch).argmax(axis=-1)) or [], truths or [], strict=True
        )
        captions = [guess if guess == truth else f"NOT {guess}\nbut {truth}" for guess, truth in pairs]
        return {"predictions": contact_sheet(self.images(batch), captions, columns=8)}


@jax.jit
def _probabilities(model: Any, inputs: jax.Array) -> jax.Array:
    return jax.nn.softmax(model(inputs))
