"""One answer for a whole image: its class, the classes that apply to it, or values."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import NAMES, contact_sheet, unknown_name
from train import hosts as mesh
from train import models
from train.errors import RunError
from train.tasks import data as loading
from train.tasks import losses as targets
from train.tasks.base import Batch, Scores, Task
from train.tasks.losses import LOSSES, Loss
from train.user_code import UserCode

# Classifiers by name or by import path.


# Each takes its arguments from the config's group of the same name, if the task has that group.
CLASSIFIERS = {
    "airbench": models.Airbench,
    "convnet": models.ConvNet,
    "resnet": models.ResNet,
    "ssm": models.StateSpaceModel,
    "transformer": models.Transformer,
    "vit": models.ViT,
}


def classifier(config: ConfigDict, code: UserCode) -> functools.partial[nnx.Module]:
    """Returns what `config.model` names, as a function of `(input_shape, num_classes, *, rngs)`."""
    offered = [name for name in CLASSIFIERS if name in config]
    if config.model in offered:
        return functools.partial(CLASSIFIERS[config.model], **config[config.model])
    if ":" not in config.model:
        raise ValueError(
            f"{unknown_name('model', config.model, offered)} Or name your own, as my_file.py:MyNet."
        )
    found = code.resolve("model", config.model)
    if isinstance(found, type) and issubclass(found, linen.Module):
        raise ValueError(
            f"{config.model} is a Linen module. Wrap it in nnx.bridge: see examples/own_model.py."
        )
    parameters = inspect.signature(found.__init__ if isinstance(found, type) else found).parameters  # type: ignore[misc]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        unknown = [name for name in config.model_args if name not in parameters]
        if unknown:
            keywords = [name for name in parameters if name not in ("self", "rngs")][2:]
            raise unknown_name(f"argument of {config.model} in config.model_args:", unknown[0], keywords)
    return functools.partial(found, **config.model_args)


def unused_fields(config: ConfigDict) -> dict[str, str]:
    if config.get("model") not in CLASSIFIERS:
        return {}
    return {"model_args": f"{config.model} takes its arguments from config.{config.model}"}


# One answer for a whole image: its class, the classes that apply to it, or values.


_TRAINING_FLAGS = ("train", "training", "is_training")
_VALUES_TO_START_FROM = 2**22
_PHOTO_SIZE = 224  # as in the recipe's evaluation


class Classification(Task):
    label_key = "label"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        arguments = dict(self.spec["targets"])
        self.loss: Loss = LOSSES[arguments.pop("loss")](**arguments)
        self.answers, self.headline = self.loss.answers, self.loss.headline
        self._predict = jax.jit(self.predict)

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """A resumed run keeps its loss. A new one has it chosen once the labels are loaded."""
        return {"loss": saved["loss"]} if saved else {}

    def create_spec(self) -> dict[str, Any]:
        return {
            "targets": targets.study(
                self.data, self.config.loss, self._label_column, strict=self.run_context.is_new
            )
        }

    @property
    def _label_column(self) -> str | None:
        return self.data.info.label_column or self.config.label  # A store of release 0.2 does not know it.

    @property
    def class_names(self) -> list[str] | None:
        info, count = self.data.info, self.loss.outputs
        candidates = [info.label_names.get("label"), self.config.class_names]
        if self.answers != "class" and self._label_column:
            candidates.append([self._label_column])
        for names in candidates:
            if names and len(names) == count:
                return list(names)
        return None if self.answers == "values" else [str(number) for number in range(count)]

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config = self.config
        splits = {
            name: config.splits[name] for name in ("train", "validation", "test") if config.splits[name]
        }
        sources = loading.sources(config, splits if config.dataset in NAMES else None)
        alphas = {ip.mixup: config.mixup_alpha, ip.cutmix: config.cutmix_alpha}
        mixings = [kind(alpha) for kind, alpha in alphas.items() if alpha]
        return ip.recipes.classification(
            sources,
            augment=self._augmentation(sources),
            image_size=config.image_size,
            policy=self.policy(),
            mixing=ip.one_of(*mixings) if len(mixings) > 1 else next(iter(mixings), None),
            **options,
        )

    def _augmentation(self, sources: Any) -> ip.Transform:
        augment, image_size = self.config.augment, self.config.image_size
        if image_size is not None or sources.are_photos:
            crop = ip.random_resized_crop(image_size or _PHOTO_SIZE)
            return crop if augment.flip is False else ip.chain(crop, ip.random_flip())
        side = max(sources.image_shape[:2])
        if augment.shift >= side or augment.cutout >= 2 * side:
            raise ValueError(
                f"config.augment's shift or cutout would blank images of {side} pixels. Lower it."
            )
        steps: list[ip.Transform] = [ip.random_crop(sources.image_shape[:2], pad=augment.shift)]
        if augment.flip:
            steps.append(ip.alternating_flip() if augment.alternate else ip.random_flip())
        if augment.cutout:
            steps.append(ip.cutout(augment.cutout))
        return ip.chain(*steps)

    def policy(self) -> ip.Transform | None:
        if self.config.policy == "rand_augment":
            return ip.rand_augment(**self.config.rand_augment)
        return ip.trivial_augment() if self.config.policy else None

    def unused_fields(self) -> dict[str, str]:
        config = self.config
        unused = unused_fields(config)
        unused |= loading.unused_fields(config, self.data.info, takes_slices=config.task == "classification")
        if any(isinstance(step, ip.random_resized_crop) for step in self.data.train.transform.steps):
            reason = "photos, and any images with an image_size, get a random resized crop and a plain flip"
            unused |= dict.fromkeys(["augment.shift", "augment.cutout", "augment.alternate"], reason)
        elif "augment" in config and not config.augment.flip:
            unused["augment.alternate"] = "config.augment.flip is off"
        if self.answers != "class":
            unused["label_smoothing"] = f"the loss is {self.spec['targets']['loss']}"
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        create = classifier(self.config, self.run_context.code)
        return create(self.input_shape(), self.loss.outputs, rngs=rngs)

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
