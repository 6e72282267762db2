"""Image classification."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
import models
from input_pipeline.base.errors import unknown_name
from input_pipeline.datasets import NAMES
from input_pipeline.interop.contact_sheet import contact_sheet
from input_pipeline.recipes.image_classification import are_photos
from input_pipeline.recipes.splitting import image_shape, split_sources
from train.machines import mesh
from train.tasks.base import Batch, Scores, Task


class Classification(Task):
    label_key = "label"
    model_classes: tuple[tuple[str, Any], ...] = (("convnet", models.ConvNet), ("resnet", models.ResNet))

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, augment = self.config, None
        splits = {
            name: config.splits[name] for name in ("train", "validation", "test") if config.splits[name]
        }
        sources = self.sources(splits if config.dataset in NAMES else None)  # a folder has its own splits
        if config.image_size is None and not are_photos(sources):
            steps = [ip.random_crop(image_shape(sources)[:2], pad=config.augment.shift)]
            steps += [ip.random_flip()] if config.augment.flip else []
            augment = ip.chain(*steps, *([ip.cutout(config.augment.cutout)] if config.augment.cutout else []))
        return ip.recipes.classification(sources, augment=augment, image_size=config.image_size, **options)

    def sources(self, splits: Mapping[str, str] | None) -> dict[str, ip.Source]:
        return split_sources(self.config.dataset, splits, data_dir=self.config.data_dir, **self.config.photos)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        name, offered = self.config.model, {k: v for k, v in self.model_classes if k in self.config}
        if name not in offered:
            raise unknown_name("model", name, offered)
        return offered[name](self.input_shape(), self.data.info.num_classes, **self.config[name], rngs=rngs)

    def input_shape(self) -> tuple[int, ...]:
        return self.image_shape

    def inputs(self, batch: Batch) -> jax.Array:
        return batch["image"]

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        logits, labels = model(self.inputs(batch), rngs), batch[self.label_key]
        targets = labels if labels.ndim == 2 else jax.nn.one_hot(labels, logits.shape[-1])
        truth, guess = targets.argmax(axis=-1), logits.argmax(axis=-1)
        if training:
            targets = optax.smooth_labels(targets, self.config.label_smoothing)
        loss = optax.softmax_cross_entropy(logits, targets)
        return {
            "loss": loss,
            "accuracy": (guess == truth).astype(jnp.float32),
            "truth": truth,
            "guess": guess,
        }

    def probabilities(self, model: Any, batch: Batch) -> np.ndarray:
        return mesh.to_host(_probabilities(model, self.inputs(batch)))

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        labels = batch[self.label_key]
        truths = self.captions(labels.argmax(axis=-1) if labels.ndim == 2 else labels)
        pairs = zip(
            self.captions(self.probabilities(model, batch).argmax(axis=-1)) or [], truths or [], strict=True
        )
        captions = [guess if guess == truth else f"NOT {guess}\nbut {truth}" for guess, truth in pairs]
        return {"predictions": contact_sheet(self.images(batch), captions, columns=8)}


@jax.jit
def _probabilities(model: Any, inputs: jax.Array) -> jax.Array:
    return jax.nn.softmax(model(inputs))
