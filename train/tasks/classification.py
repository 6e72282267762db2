"""The task that predicts one thing for a whole image: its class, a set of classes, or numeric values."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import NAMES, contact_sheet
from train import hosts
from train.config_fields import kind_of
from train.tasks.base import Batch, Scores, Task
from train.tasks.data import SPLITS, load_sources, unused_data_fields
from train.tasks.losses import LOSSES, Loss, choose_loss
from train.tasks.model_choice import call_model, choose_model, unused_model_fields

_VALUES_TO_START_FROM = 2**22  # A model's `start_from` gets at least this many input values.
_PHOTO_SIZE = 224  # The recipe evaluates encoded images at this size.


class Classification(Task):
    """Trains an image classifier or regressor. Its name in a config is `classification`.

    The form of the labels chooses the loss, as "Targets and losses" describes.

    **Augmentation.** Encoded images, and any images if `image_size` is set, get a random resized crop and a
    flip. The crop is 224 pixels by default. Other images get the shift, flip and cutout of `config.augment`.
    Any `policy`, mixup or CutMix follows.

    **Your own model** is called as `model(images)`, and returns logits of shape `(B, num_classes)`. For
    regression, `num_classes` is the number of targets.

    If the model has a method `start_from(inputs)`, a new run without `init_from` calls it once before
    training. It gets the first few training batches as one NumPy array, and can initialize the model from
    them.

    **Metrics.** `loss`, and those that belong to the loss: `accuracy` and `top5_accuracy`,
    `mean_average_precision`, or `mean_absolute_error` and `target_errors`. Label smoothing applies only to
    the training loss.

    **Pictures.** `predictions.png` shows some examples with their predictions, and marks the mistakes.

    Attributes:
        label_key: The field of a batch that holds the targets.
        loss: The loss, with its metrics.
    """

    label_key = "label"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        arguments = dict(self.spec["targets"])
        self.loss: Loss = LOSSES[arguments.pop("loss")](**arguments)
        self.answers, self.headline = self.loss.answers, self.loss.headline
        self.num_classes = self.loss.outputs
        self._predict = jax.jit(self.predict)

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Keeps a resumed run's loss. A new run chooses one when its labels are loaded."""
        derived = super().derive_fields(config, saved)
        if saved:
            derived["loss"] = saved["loss"]
        return derived

    def create_spec(self) -> dict[str, Any]:
        is_new = self.run_context.is_new
        return {"targets": choose_loss(self.data, self.config.loss, self._label_column, strict=is_new)}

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
        splits = {name: config.splits[name] for name in SPLITS if config.splits[name]}
        sources = load_sources(config, splits if config.dataset in NAMES else None)
        return ip.recipes.classification(
            sources,
            augment=self._augmentation(sources),
            image_size=config.image_size,
            policy=self.policy(),
            mixing=self._mixing(),
            antialias=config.antialias,
            **options,
        )

    def _mixing(self) -> ip.Transform | None:
        mixup_alpha, cutmix_alpha = self.config.mixup_alpha, self.config.cutmix_alpha
        if mixup_alpha and cutmix_alpha:
            return ip.one_of(ip.mixup(mixup_alpha), ip.cutmix(cutmix_alpha))
        if mixup_alpha:
            return ip.mixup(mixup_alpha)
        return ip.cutmix(cutmix_alpha) if cutmix_alpha else None

    def _augmentation(self, sources: Any) -> ip.Transform:
        augment, image_size = self.config.augment, self.config.image_size
        if image_size is not None or sources.are_photos:
            crop = ip.random_resized_crop(image_size or _PHOTO_SIZE, antialias=self.config.antialias)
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
        """Returns the augmentation policy that the config names, if any."""
        if self.config.policy == "rand_augment":
            return ip.rand_augment(**self.config.rand_augment)
        return ip.trivial_augment() if self.config.policy else None

    def unused_fields(self) -> dict[str, str]:
        config = self.config
        unused = unused_model_fields(config)
        unused |= unused_data_fields(config, self.data, takes_slices=kind_of(config) == "classification")
        if any(isinstance(step, ip.random_resized_crop) for step in self.data.train.transform.steps):
            reason = "encoded images, and any with an image_size, get a random resized crop and a plain flip"
            unused |= dict.fromkeys(["augment.shift", "augment.cutout", "augment.alternate"], reason)
        elif "augment" in config and not config.augment.flip:
            unused["augment.alternate"] = "config.augment.flip is off"
        if self.answers != "class":
            unused["label_smoothing"] = f"the loss is {self.spec['targets']['loss']}"
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        create = choose_model(self.config, self.run_context.code)
        return create(self.input_shape(), self.num_classes, rngs=rngs)

    def start_from_data(self, model: Any) -> None:
        if hasattr(model, "start_from"):
            values_per_batch = self.config.batch_size * math.prod(self.input_shape())
            count = math.ceil(_VALUES_TO_START_FROM / values_per_batch)
            batches = (hosts.to_host(self.data.train[step]) for step in range(count))
            model.start_from(np.concatenate([self.inputs(batch) for batch in batches]))

    def input_shape(self) -> tuple[int, ...]:
        """Returns the shape of one example as the model takes it."""
        return self.image_shape

    def inputs(self, batch: Batch) -> jax.Array:
        """Returns a batch's inputs as the model takes them."""
        return batch["image"]

    def _outputs(self, model: Any, batch: Batch, rngs: nnx.Rngs, training: bool) -> jax.Array:
        inputs = self.inputs(batch)
        return call_model(model, inputs, shape=(len(inputs), self.num_classes), rngs=rngs, training=training)

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        smoothing = self.config.label_smoothing if training else 0.0
        return self.loss.score(self._outputs(model, batch, rngs, training), batch[self.label_key], smoothing)

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        return self.loss.summarize(rows)

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        return self.loss.answer(self._outputs(model, batch, nnx.Rngs(0), training=False))

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        batch = self.examples_to_draw(split)
        answers = hosts.to_host(self._predict(model, batch))
        targets = hosts.to_host(jax.jit(self.loss.targets)(batch[self.label_key]))
        names = self.class_names or []
        captions = [self.loss.caption(*pair, names) for pair in zip(answers, targets, strict=True)]
        return {"predictions": contact_sheet(self.images(batch), captions, columns=8)}
