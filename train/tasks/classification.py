"""Image classification."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
import models
from input_pipeline.errors import unknown_name
from train.pictures import contact_sheet
from train.tasks.base import Batch, Task


class Classification(Task):
    label_key = "label"
    model_classes: tuple[tuple[str, Any], ...] = (("convnet", models.ConvNet), ("resnet", models.ResNet))

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config = self.config
        splits = {name: split for name, split in config.splits.items() if split}
        splits = {name: splits[name] for name in ("train", "validation", "test") if name in splits}
        augment = [ip.random_flip()] if config.augment.flip else []
        if config.augment.shift:
            shape = (
                ip.load(config.dataset, config.splits.train, data_dir=config.data_dir)
                .info.fields["image"]
                .shape
            )
            augment.insert(0, ip.random_crop((shape[0], shape[1]), pad=config.augment.shift))
        if config.augment.cutout:
            augment.append(ip.cutout(config.augment.cutout))
        return ip.recipes.classification(config.dataset, splits=splits, augment=ip.chain(*augment), **options)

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
        targets = jax.nn.one_hot(labels, logits.shape[-1])
        if training:
            targets = optax.smooth_labels(targets, self.config.label_smoothing)
        return {
            "loss": optax.softmax_cross_entropy(logits, targets),
            "accuracy": (logits.argmax(axis=-1) == labels).astype(jnp.float32),
        }

    def pictures(self, model: Any, split: str) -> dict[str, Image]:
        batch, count = self.examples_to_draw(split)
        guesses, truths = (
            self.captions(predict(model, self.inputs(batch))),
            self.captions(batch[self.label_key]),
        )
        pairs = zip(guesses or [], truths or [], strict=True)
        captions = [guess if guess == truth else f"NOT {guess}\nbut {truth}" for guess, truth in pairs]
        return {"predictions": contact_sheet(self.images(batch)[:count], captions, columns=8)}


@jax.jit
def predict(model: Any, inputs: jax.Array) -> jax.Array:
    return model(inputs).argmax(axis=-1)
