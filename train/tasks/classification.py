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

_MODELS = {"convnet": models.ConvNet, "resnet": models.ResNet}
_EXAMPLES_IN_PICTURE = 40


class Classification(Task):
    input_key, label_key = "image", "label"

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
        name, info = self.config.model, self.data.info
        if name not in _MODELS or name not in self.config:
            raise unknown_name("model", name, [each for each in _MODELS if each in self.config])
        return _MODELS[name](info.fields["image"].shape, info.num_classes, **self.config[name], rngs=rngs)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        logits, labels = model(batch[self.input_key], rngs), batch[self.label_key]
        targets = jax.nn.one_hot(labels, logits.shape[-1])
        if training:
            targets = optax.smooth_labels(targets, self.config.label_smoothing)
        return {
            "loss": optax.softmax_cross_entropy(logits, targets),
            "accuracy": (logits.argmax(axis=-1) == labels).astype(jnp.float32),
        }

    def pictures(self, model: Any, split: str) -> dict[str, Image]:
        batch = next(iter(self.data.eval(split)))
        count = min(_EXAMPLES_IN_PICTURE, int(batch["mask"].sum()))
        names = self.data.info.class_names or []
        captions = [
            names[guess] if guess == label else f"WRONG: {names[guess]}\nis {names[label]}"
            for guess, label in zip(
                _predict(model, batch[self.input_key]).tolist()[:count],
                batch[self.label_key].tolist(),
                strict=False,
            )
        ]
        return {"predictions": contact_sheet(self.images(batch)[:count], captions, columns=8)}


@jax.jit
def _predict(model: Any, inputs: jax.Array) -> jax.Array:
    return model(inputs).argmax(axis=-1)
