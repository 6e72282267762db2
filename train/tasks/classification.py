"""One answer for a whole image: its class, the classes that apply to it, or values."""

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import NAMES, contact_sheet
from train.errors import RunError
from train.machines import mesh
from train.tasks import loading, policies, targets
from train.tasks.architectures import classifier, unused_classifiers
from train.tasks.base import Batch, Scores, Task
from train.tasks.losses import LOSSES, Loss

_TRAINING_FLAGS = ("train", "training", "is_training")
_VALUES_TO_START_FROM = 2**22


class Classification(Task):
    label_key = "label"
    _takes_photo_crops = False
    free_fields: tuple[str, ...] = loading.FREE_FIELDS

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        arguments = dict(self.targets)
        self.loss: Loss = LOSSES[arguments.pop("loss")](**arguments)
        self.answers, self.headline = self.loss.answers, self.loss.headline
        self._predict = jax.jit(self.predict)

    @functools.cached_property
    def targets(self) -> dict[str, Any]:
        """Plain data, so that a workdir remembers it."""
        return targets.study(self.data, self.config.get("loss"), as_released="loss" not in self.config)

    @property
    def class_names(self) -> list[str] | None:
        names, count = self.data.info.label_names.get("label", ()), self.loss.outputs
        for each in (names, self.config.get("class_names") or ()):  # a source keeps none for one float
            if len(each) == count:
                return list(each)
        return None if self.answers == "values" else [str(number) for number in range(count)]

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
            flip = ip.alternating_flip() if config.augment.get("alternate") else ip.random_flip()
            steps += [flip] if config.augment.flip else []
            augment = ip.chain(*steps, *([ip.cutout(config.augment.cutout)] if config.augment.cutout else []))
        options |= {"policy": policies.policy(config), "mixing": policies.mixing(config)}
        return ip.recipes.classification(sources, augment=augment, image_size=config.image_size, **options)

    def unused_fields(self) -> dict[str, str]:
        config = self.config
        unused = unused_classifiers(config) | policies.unused_fields(config)
        if config.dataset not in NAMES:
            unused["splits"] = f"{config.dataset} has splits of its own"
        if self._takes_photo_crops:
            unused["augment"] = (
                "photos, and any images with an image_size, get a random resized crop and a flip"
            )
        if self.answers != "class":
            unused["label_smoothing"] = f"the loss is {self.targets['loss']}"
        return unused | loading.unused_fields(config, self.data.info)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return classifier(self.config)(self.input_shape(), self.loss.outputs, rngs=rngs)

    def start_from_data(self, model: Any) -> None:
        if hasattr(model, "start_from"):
            count = -(-_VALUES_TO_START_FROM // (self.config.batch_size * math.prod(self.input_shape())))
            batches = (mesh.to_host(self.data.train[step]) for step in range(count))
            model.start_from(np.concatenate([self.inputs(batch) for batch in batches]))

    def input_shape(self) -> tuple[int, ...]:
        return self.image_shape

    def inputs(self, batch: Batch) -> jax.Array:
        return batch["image"]

    def _outputs(self, model: Any, batch: Batch, rngs: nnx.Rngs, training: bool) -> jax.Array:
        inputs, taken = self.inputs(batch), inspect.signature(model).parameters
        offered = {"rngs": rngs, "deterministic": not training} | dict.fromkeys(_TRAINING_FLAGS, training)
        outputs = model(inputs, **{name: value for name, value in offered.items() if name in taken})
        if (shape := getattr(outputs, "shape", None)) != (expected := (len(inputs), self.loss.outputs)):
            raise RunError(
                f"For inputs of shape {inputs.shape}, the model must give one array of shape {expected}, "
                f"not {shape or f'a {type(outputs).__name__}'}. End it in a layer of num_classes outputs."
            )
        return outputs.astype(jnp.float32)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        smoothing = self.config.label_smoothing if training else 0.0
        return self.loss.score(self._outputs(model, batch, rngs, training), batch[self.label_key], smoothing)

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return self.loss.summarize(rows)

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        return self.loss.answer(self._outputs(model, batch, nnx.Rngs(0), training=False))

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch, names = self.examples_to_draw(split), self.class_names or []
        rows = mesh.to_host((self._predict(model, batch), jax.jit(self.loss.targets)(batch[self.label_key])))
        captions = [self.loss.caption(answer, target, names) for answer, target in zip(*rows, strict=True)]
        return {"predictions": contact_sheet(self.images(batch), captions, columns=8)}
