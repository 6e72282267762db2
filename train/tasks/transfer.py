"""The `transfer` config starts from the weights that `config.pretrained` names.

That is a name on the Hugging Face hub, which is downloaded once, or a local folder or safetensors file. It
may also be an earlier run or its export. The run detects which kind of weights it has, and records that in
`backbone`:

- `resnet` is a ResNet from timm or torchvision, such as the default, `timm/resnet18.a1_in1k`. Set
  `resnet.depth` to match it.
- `vit` is a ViT or DINOv2 as `transformers` saves them, with `config.json` and `preprocessor_config.json`.
  Examples are `facebook/dinov2-small` and `google/vit-base-patch16-224`. DINOv2 with registers and DINOv2
  giant are not supported.
- `run` is a classification, transfer, SimCLR or SigLIP run. It supplies the model, the image size and the
  pixel normalization. If it has a model of your own, name that again with `model` and `model_args`.

Published weights are rejected if they have a tensor that the model does not use, other than a classifier, a
pooler or a mask token.

**Derived fields.** The default config leaves these fields unset. Unless you set them, the run derives them
from the weights and logs them:

| Field | `resnet` | `vit` | `run` |
|---|---|---|---|
| `probe` | False | True | True, or False for your own model |
| `num_steps` | 150 | 0, or 150 if `probe=False` | 150 |
| `optimizer.learning_rate` | 5e-5 | 1e-5 | 1e-3 |
| `pipeline.method` | `bilinear` | `bicubic` | `bilinear` |
| `pipeline.crop_size` | `published_crop_size` | `published_crop_size` | That run's image size |
| `pipeline.resize_size` | 160, for crops up to 160 | Big Transfer's ratio | The crop size |

`published_crop_size` is 128. In `:full` it is unset, which gives Big Transfer's crop size. For a ViT, and
for a ResNet with larger crops, `pipeline.resize_size` has Big Transfer's ratio to the crop size. If
`pretrained` is an earlier transfer run, the crop size is that run's, and the other fields follow the column
of the weights that it started from.

**Linear probes.** A probe computes the features of each training image once, without augmentation, and keeps
them in memory. It then fits the model's head to them with L-BFGS, which takes no training steps. Setting
`probe=True` makes an unset `num_steps` 0. If `num_steps` is above 0, the whole model is fine-tuned after the
probe.

To fine-tune a finished probe, run it again with a `num_steps`. You may then also change
`optimizer.learning_rate`, `optimizer.rates`, `optimizer.warmup`, `optimizer.weight_decay`, `label_smoothing`,
`policy` and `rand_augment`. Other training settings need a new workdir.
"""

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
from train.cluster import with_progress
from train.config_fields import flag_for, flatten, is_import_path
from train.errors import RunError
from train.saved_models import PLAIN_SCALE, Architecture, SavedModel, is_saved_model
from train.tasks import probes
from train.tasks.base import Batch, Scores
from train.tasks.classification import Classification
from train.tasks.data import load_sources
from train.tasks.model_choice import MODELS, choose_model, usual_arguments
from train.tasks.pictures import confusion_matrix
from train.tasks.starting_weights import architecture_in, start_from

_MAX_CLASSES_IN_MATRIX = 200
_PROBE_PRIOR = 1.0  # The probe's weight decay is this, divided by the number of examples.
_RESNET_RESIZE = 160
_BACKBONES = {"resnet": "resnet", "class_token_vit": "vit"}  # The keys are the names of architectures.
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
    """Adapts a pretrained model to new labels. Its name in a config is `transfer`.

    It fits a linear probe, fine-tunes the whole model, or does one after the other, as "Pretrained weights"
    describes. The data goes through `ip.recipes.transfer`, and the losses are those of `Classification`.

    **Your own model** is called as `model(images)`, with the pixels normalized as the weights expect. It
    returns logits of shape `(B, num_classes)`. To load published weights, it must be a subclass of
    `train.models.ResNet` or `train.models.ClassTokenViT`. Any model can start from an earlier run of the same
    model. For a probe, the model must end in an `nnx.Linear` that is named `head` and has a bias.

    **Metrics.** Those of `Classification`, and two more with the softmax loss:

    - `class_accuracy` is the accuracy of each class that the split contains.
    - `confusion` is the confusion matrix, with a row for each true class. It is reported for up to 200
      classes.

    **Pictures.** `predictions.png` shows some examples with their predictions, and `confusion.png` shows the
    confusion matrix.

    Attributes:
        architecture: The model's name and arguments, and the pixel normalization that its weights expect.
    """

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.starts_fitted = config.probe
        architecture: Any = architecture_in(self)
        self.architecture, channels = architecture, architecture.input_shape[-1]
        if config.backbone == "run" and self.image_shape[-1] not in (1, channels):
            raise RunError(
                f"{config.pretrained} was trained on images of {channels} channel(s), but these have "
                f"{self.image_shape[-1]}. Choose other weights, or convert the images."
            )

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Chooses the recipe by the backbone, which it reads from the weights."""
        backbone = config.backbone or (saved["backbone"] if saved else None)
        if not saved and is_saved_model(config.pretrained):
            if backbone not in (None, "run"):
                raise ValueError(
                    f"{config.pretrained} is a run, so set config.backbone to run, not {backbone}."
                )
            backbone = "run"
        backbone = backbone or models.backbone_of(config.pretrained)
        if backbone != "run":
            recipe = _recipe_for(backbone, config, config.published_crop_size)
        elif saved:  # The earlier run may be gone.
            recipe = {name: flatten(saved)[name] for name in _recipe_for(backbone, config, None)}
        else:
            earlier: Any = _earlier_architecture(SavedModel(config.pretrained), config)
            # A transfer from published weights still has their model, and is treated as they are.
            is_published = earlier.scale != PLAIN_SCALE and earlier.name in _BACKBONES
            like = _BACKBONES[earlier.name] if is_published else "run"
            recipe = _recipe_for(like, config, min(earlier.input_shape[:2]))
        return super().derive_fields(config, saved) | {"backbone": backbone} | recipe

    def create_spec(self) -> dict[str, Any]:
        """Adds the architecture of a ViT or of an earlier run, so that this run loads without them."""
        config = self.config
        if config.backbone == "run":
            architecture = _earlier_architecture(self._earlier_model, config)
            earlier = {"location": config.pretrained, "architecture": architecture._asdict()}
            return super().create_spec() | {"earlier": earlier}
        vit = models.vit_settings(config.pretrained) if config.backbone == "vit" else None
        return super().create_spec() | {"vit": vit}

    @functools.cached_property
    def _earlier_model(self) -> SavedModel:
        return SavedModel(self.config.pretrained)

    def other_inputs(self) -> dict[str, str]:
        """Returns the weights' digest. A resumed run does not need the weights, so it checks only local ones.

        It does not check an earlier run at its original location, which may have been trained further since.
        """
        weights, earlier = self.config.pretrained, self.spec.get("earlier")
        is_same_run = earlier and earlier["location"] == weights
        if not self.run_context.is_new and (is_same_run or not Path(weights).expanduser().exists()):
            return {}
        digest = self._earlier_model.digest() if is_saved_model(weights) else models.weights_digest(weights)
        return {"the pretrained weights": digest}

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
            unused["benchmark_per_class"] = "it applies only to CIFAR and MNIST"
        elif config.per_class is not None:
            unused["benchmark_per_class"] = "per_class is set"
        if not self._per_class():
            unused["pipeline.subset_seed"] = "every example is used"
        if not any(isinstance(step, ip.mixup) for step in self.data.train.transform.steps):
            unused["pipeline.mixup_per_example"] = "mixup_alpha is 0"
        if config.backbone == "vit":
            unused |= dict.fromkeys(["resnet", "freeze_batch_norm"], "config.backbone is vit")
        if config.backbone == "run":
            name, arguments = self.architecture.name, self.architecture.arguments
            reason = f"the model is that of {config.pretrained}"
            unused["published_crop_size"] = reason
            for key, value in config.resnet.items():
                if name != "resnet" or arguments[key] != value:
                    unused[f"resnet.{key}"] = reason
        if not config.num_steps:
            # Without a crop_size, resize_size decides the size that the probe sees.
            resizing = ["pipeline.resize_size"] if config.pipeline.crop_size else []
            reason = "a probe takes no steps. To fine-tune, set num_steps"
            unused |= dict.fromkeys([*_FINE_TUNING_FIELDS, *resizing], reason)
        return unused

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        _, name, arguments, shape, _ = self.architecture
        if is_import_path(name):
            create = choose_model(self.config, self.run_context.code)
        else:
            create = functools.partial(MODELS[name], **arguments)
        return create(tuple(shape), self.num_classes, rngs=rngs)

    def load_starting_weights(self, model: Any) -> None:
        if self.config.backbone == "run":
            start_from(self._earlier_model, self, model)
        elif isinstance(model, models.ResNet | models.ClassTokenViT):
            models.load_pretrained(model, self.config.pretrained, head=False, antialias=True)
        else:
            raise RunError(
                f"Published weights fit only a train.models.ResNet or ClassTokenViT, and {self.config.model} "
                "is neither. Subclass one of those, or set config.pretrained to a run of this model."
            )

    def start_from_data(self, model: Any) -> None:
        """Fits the head as a linear probe. Each training image's features are computed once."""
        if not self.starts_fitted:
            return
        if not (isinstance(getattr(model, "head", None), nnx.Linear) and model.head.use_bias):
            raise RunError(
                "A probe needs a model that ends in an nnx.Linear named head, with a bias. Set config.probe "
                "to False."
            )
        model.eval()
        batches = self.data.eval("train")
        encode = functools.partial(jax.jit(self._features), model)
        _log.info("Fitting a linear probe to the features of %s images.", f"{len(batches.source):,}")
        rows = probes.collect_features(encode, with_progress(batches, "Features"))
        weight_decay = _PROBE_PRIOR / len(batches.source)
        probe = probes.fit_probe(
            rows["z"], rows["label"], rows["mask"], self.loss.outputs, self._errors, weight_decay
        )
        probe = jax.device_get(probe)
        model.head.kernel.set_value(probe.kernel)
        model.head.bias.set_value(probe.bias)

    def _features(self, model: Any, batch: Batch) -> Batch:
        body = nnx.clone(model)
        body.head = nnx.Sequential()  # The model then returns what its head would get.
        features = body(self.inputs(batch), **usual_arguments(body, None, training=False)).astype(np.float32)
        return {"z": features, "label": batch["label"], "mask": batch["mask"]}

    def _errors(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return self.loss.score(outputs, labels, 0.0)["loss"]

    def inputs(self, batch: Batch) -> jax.Array:
        """Scales pixels as the weights expect. Gray images broadcast to the model's channels."""
        channels = self.architecture.input_shape[-1]
        mean, std = np.broadcast_to(np.array(self.architecture.scale, np.float32), (2, channels))
        return ((batch["image"] + 1) / 2 - mean) / std

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        if self.config.freeze_batch_norm:  # A few small batches would spoil the pretrained statistics.
            model.set_attributes(use_running_average=True, raise_if_not_found=False)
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


def _recipe_for(backbone: str, config: ConfigDict, default_crop_size: int | None) -> dict[str, Any]:
    """Returns values for the unset fields.

    A ResNet is fine-tuned, and a ViT gets a probe on bicubic images. A model that an earlier run trained from
    scratch gets a probe and is then fine-tuned, at a higher learning rate and without zooming in.
    """
    crop_size = config.pipeline.crop_size or default_crop_size
    has_small_crops = 0 < (crop_size or 0) <= _RESNET_RESIZE
    has_known_head = not is_import_path(config.model)
    probe, learning_rate, method, resize_size = {
        "resnet": (False, 5e-5, "bilinear", _RESNET_RESIZE if has_small_crops else None),
        "vit": (True, 1e-5, "bicubic", None),
        "run": (has_known_head, 1e-3, "bilinear", crop_size),
    }[backbone]
    is_probe_alone = backbone == "vit" if config.probe is None else config.probe
    return {
        "probe": probe,
        "num_steps": 0 if is_probe_alone else 150,
        "optimizer.learning_rate": learning_rate,
        "pipeline.method": method,
        "pipeline.crop_size": crop_size,
        "pipeline.resize_size": resize_size,
    }


def _earlier_architecture(saved: SavedModel, config: ConfigDict) -> Architecture:
    """Returns the architecture of the run that `config.pretrained` names, if transfer can rebuild it."""
    location, architecture = saved.location, saved.architecture
    if not (architecture and architecture.scale):
        raise RunError(
            f"{location} is not known to hold a model of the task classification, transfer, simclr or "
            "siglip. For another task, give it as that task's init_from. For an export of release 0.2, give "
            "its workdir."
        )
    if not architecture.input_shape:
        raise RunError(f"{location} does not record its image size. Run --mode=eval there once.")
    if is_import_path(architecture.name) and not is_import_path(config.model):
        fields = flatten({"model": architecture.name, "model_args": architecture.arguments})
        raise RunError(
            f"The model of {location} is code that runs only if you name it. If you trust it, add "
            + " ".join(flag_for(field, value) for field, value in fields.items())
        )
    return architecture
