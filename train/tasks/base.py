"""Defines `Task`, the interface between the train loop and what it trains."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

from input_pipeline.recipes import Recipe
from input_pipeline.support import default_antialias
from train import hosts
from train.errors import RunError
from train.serialization import to_json
from train.tasks.data import bilinear_resizes, parse_order
from train.user_code import HOW_TO_USE_CHANGED_CODE, UserCode

Batch = dict[str, jax.Array]
Scores = dict[str, Any]

_EXAMPLES_IN_PICTURE = 32


def _register_as_nnx_data(tracer: jax.Array) -> None:
    nnx.register_data_type(type(tracer))


# Models are made under `jit`. NNX treats a module's bare array, such as a table of positions, as data. It
# does not treat the tracer that stands for that array so, unless the tracer's type is registered.
jax.eval_shape(_register_as_nnx_data, 0)


class Samples(NamedTuple):
    """The images that `Task.sample` returns.

    Attributes:
        images: Floats from -1 to 1, of shape `(N, H, W, C)`.
        labels: The class of each image, or None if the model takes no class.
    """

    images: jax.Array
    labels: np.ndarray | None


class RunContext(NamedTuple):
    """What a task knows about its run, apart from the config.

    Attributes:
        code: Imports the user's code that the config names.
        is_new: Whether the run has not started yet. A run that has started is never rejected for the settings
            and data that it began with.
        spec: The `spec` that the run saved, if any.
        saved_data: Makes a stand-in for the result of `load_data`, if the run is opened without its data.
    """

    code: UserCode
    is_new: bool = True
    spec: dict[str, Any] | None = None
    saved_data: Callable[["Task"], Any] | None = None


class Task(abc.ABC):
    """The base class of tasks. A task defines a run's data, model, loss, metrics and pictures.

    A subclass must define `load_data`, `create_model` and `score`. The other methods are optional. To use it,
    set `config.task` to its import path, such as `my_file.py:Denoiser`, in any config.

    **Config fields.** A task reads the fields that it needs from `self.config`, and your config file may add
    new ones. An added field is rejected if it is inside `optimizer`. It is also rejected as a likely typo if
    it resembles a standard field, such as `learning_rate`, and your task's files never mention it.

    **Changing a built-in task.** Subclass one of the classes in `train.tasks`, and override any of the
    methods below. The subclass keeps the config fields of its base class, and their checks.

    **Loaded runs.** `train.load` does not call `load_data`, so that a run can predict without its data. The
    task still has `self.data.info`, `self.image_shape` and `self.spec`. If it asks for examples, the data is
    loaded at that point. In two cases a run does need its data to predict, and warns of this when it starts:

    - `load_data` sets attributes of the task. Return those values from `create_spec` instead.
    - The evaluation transform contains a function that is not defined at the top level of a file, such as a
      lambda.

    Args:
        config: The run's config.

    Attributes:
        config: The run's config, with values derived for its unset fields.
        data: The recipe that `load_data` returned.
        answers: What a row of `predict` holds. The default is `"values"`. `"class"` means probabilities of
            classes that exclude one another, and `"classes"` means an independent probability for each class.
            `"label_map"` and `"boxes"` mean the predictions of `Segmentation` and `Detection`.
        headline: The metric that `keep_best=True` compares. The default is `"loss"`.
        starts_fitted: Whether the model is already useful before the first step, as a linear probe is. If so,
            `num_steps` may be 0, and `keep_best` also considers the starting weights.
        free_fields: The names of your own config fields that may change when a run resumes.
        path_fields: The names of your own config fields that hold paths. They may change when a run resumes,
            and may differ between hosts.

    Example:
        ```python
        class Denoiser(train.Task):
            def load_data(self, **options):
                name, data_dir = self.config.dataset, options["data_dir"]
                sources = {split: ip.load(name, split, data_dir=data_dir) for split in ("train", "test")}
                noisy = ip.chain(ip.normalize(), ip.add_noise(0.5))
                return ip.recipes.Recipe(sources, train_transform=noisy, eval_transform=noisy, **options)

            def create_model(self, rngs):
                channels = self.image_shape[-1]
                return nnx.Conv(channels, channels, (5, 5), rngs=rngs)

            def score(self, model, batch, rngs, *, training):
                errors = model(batch["noisy"]) - batch["image"]
                return {"loss": (errors**2).mean(axis=(1, 2, 3))}
        ```
    """

    run_context: RunContext  # `create_task` sets this.
    data: Recipe
    answers = "values"
    headline = "loss"
    starts_fitted = False
    free_fields: tuple[str, ...] = ()
    path_fields: tuple[str, ...] = ()

    def __init__(self, config: ConfigDict) -> None:
        if config.get("antialias") is None:  # A resumed run has its own value, from `derive_fields`.
            config.antialias = True
        self.config = config
        before = dict(vars(self))
        load = self.run_context.saved_data or load_recipe
        data = load(self)
        # A run whose `load_data` sets attributes cannot be loaded without its data.
        self.set_by_load_data = [
            name for name, value in vars(self).items() if name not in before or before[name] is not value
        ]
        self.data = data

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns values for the config fields that are None, by their dotted names.

        It is called before the data is loaded. A value is ignored if its field is already set. An override
        should add to the result of `super()`, which keeps a resumed run's `antialias`.

        Args:
            config: The config as the user gave it.
            saved: The config of the run that is resumed, or None for a new run.
        """
        return {"antialias": saved["antialias"]} if saved else {}

    def create_spec(self) -> dict[str, Any]:
        """Returns what the trained model needs to know about its data, such as a mean.

        It is called once for a run, and the result is saved in the workdir as JSON. The values may be
        numbers, strings, arrays, and lists or dicts of those. Read them from `self.spec`.
        """
        return {}

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """The result of `create_spec` from when the run started.

        It always has the form that JSON gives it: arrays and tuples are lists, and keys are strings.
        """
        if self.run_context.spec is not None:
            return self.run_context.spec
        spec = self.create_spec()
        try:
            return to_json(spec)
        except TypeError as error:
            raise RunError(
                f"{type(self).__name__}.create_spec must give numbers, text and arrays: {error}."
            ) from None

    @abc.abstractmethod
    def load_data(self, **options: Any) -> Recipe:
        """Returns the task's data, as an `ip.recipes.Recipe` or the result of a built-in recipe.

        Args:
            **options: The arguments to pass on to the recipe. They are `batch_size`, `seed`, `data_dir` and
                `sharding`, and also `order` if the config sets one.
        """

    @abc.abstractmethod
    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """Returns a new model. It is called under `jax.jit`.

        Args:
            rngs: The random keys for the initial weights.
        """

    @abc.abstractmethod
    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Returns the loss and other metrics of each example in a batch. It is called under `jax.jit`.

        Args:
            model: The model, in training or evaluation mode.
            batch: A batch, after the training or evaluation transform.
            rngs: Random keys that are new at each step.
            training: Whether this is a training step.

        Returns:
            A dict of arrays, each with one row for each example. Training minimises the mean of `"loss"`.
            Floats and booleans are averaged and logged, without the padding rows. Integers, and arrays whose
            name starts with `_`, are not averaged. In evaluation they are passed to `summarize`.
        """

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        """Returns Pillow images by name, after each evaluation.

        Each is written to the workdir as `NAME.png`, and to TensorBoard.

        Args:
            model: The model, in evaluation mode.
            split: The split to draw examples from. It is `"train"` if the data has no held-out split.
            scores: The metrics of that split, if it was scored.
        """
        return {}

    def load_starting_weights(self, model: Any) -> None:  # noqa: B027
        """Loads weights, such as pretrained ones, into a new run's model. `init_from` replaces this step.

        Args:
            model: The model, which is changed in place.
        """

    def start_from_data(self, model: Any) -> None:  # noqa: B027
        """Initializes a new run's model from the data, after `load_starting_weights`.

        Every process calls this, so it may run the model on batches. In a run with `init_from`, it is called
        only if `starts_fitted` is true.

        Args:
            model: The model, which is on the devices and is changed in place.
        """

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Returns the metrics of a whole split that are not means over examples, such as mean IoU.

        Args:
            rows: The arrays from `score` that were not averaged, for all of the split's examples. Padding
                rows have been removed.
        """
        return {}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Returns a dict of further metrics for each split. Use it for those that need their own pass.

        Args:
            model: The model, in evaluation mode.
            splits: The names of the splits that are being scored.
        """
        return {}

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        """Generates images, for `--mode=sample`, `Run.sample` and the Fréchet distance.

        Args:
            model: The model, in evaluation mode.
            key: The random key.
            numbers: One integer for each image to generate. If the model takes a class, use this number
                modulo the number of classes.
        """
        raise RunError(f"A {self.config.task} run makes no samples. Try --mode=eval.")

    @property
    def example_captions(self) -> list[str] | None:
        """The captions to sample from if the user gives none, or None if the model takes no caption."""
        return None

    def sample_for_captions(self, model: Any, key: jax.Array, captions: Sequence[str]) -> jax.Array:
        """Generates an image from -1 to 1 for each caption. A task with `example_captions` must define this.

        Args:
            model: The model, in evaluation mode.
            key: The random key.
            captions: The captions.
        """
        raise NotImplementedError

    def embed_texts(self, model: Any, texts: Sequence[str]) -> np.ndarray:
        """Returns a vector for each text, in the same space as the vectors that `predict` gives for images.

        Args:
            model: The model, in evaluation mode.
            texts: The texts.
        """
        raise RunError(f"A {self.config.task} run has no text tower. Only a siglip run embeds texts.")

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        """Returns one array with a row for each example. A task needs this method to predict or export.

        Set `answers` to say what a row holds.

        Args:
            model: The model, in evaluation mode.
            batch: A batch, after the evaluation transform. Its labels are placeholders.
        """
        raise RunError(
            f"The task {self.config.task} makes no predictions. To predict or export, a task needs the "
            "method predict(self, model, batch)."
        )

    def unused_fields(self) -> dict[str, str]:
        """Returns the config fields or groups that have no effect on this run, each with the reason.

        A run in which the user has changed one of them is rejected. Without this method, only the fields of
        the training loop itself are checked in this way.
        """
        return {}

    def other_inputs(self) -> dict[str, str]:
        """Returns digests, by name, of any inputs other than the data, such as a vocabulary.

        A run does not resume if one of them has changed.
        """
        return {}

    def identity(self) -> dict[str, Any]:
        """Returns the entries of `results.json` that say which data the results are for."""
        return {"dataset": self.data.info.name, "generated": self.data.info.generated}

    @property
    def class_names(self) -> list[str] | None:
        """The name of each column of `predict`, or None if the columns have no names."""
        return self.data.info.class_names

    @functools.cached_property
    def num_classes(self) -> int:
        """The number of classes or targets that the model is made for. The default is that of the data.

        `init_from` finds the model's head by changing this number, so size the head with it. Set it to 0 if
        the model does not depend on the classes.
        """
        return self.data.info.num_classes or 0

    @functools.cached_property
    def abstract_model(self) -> Any:
        """The model with shapes and dtypes in place of its arrays."""

        def create() -> nnx.Module:
            model = self.create_model(nnx.Rngs(0))
            if not isinstance(model, nnx.Module):
                raise RunError(
                    f"The model must be an nnx.Module, but is a {type(model).__name__}. Wrap a Linen "
                    "module in nnx.bridge.ToNNX: see examples/own_model.py."
                )
            return model

        return nnx.eval_shape(create)

    @functools.cached_property
    def image_shape(self) -> tuple[int, ...]:
        """The `(H, W, C)` of one example after the training transform."""
        return jax.eval_shape(self.images, self.data.train.iterate().element_spec).shape[1:]

    def examples_to_draw(self, split: str) -> Batch:
        """Returns up to 32 examples from a split's first evaluation batch, on the host, for `pictures`.

        Args:
            split: The name of the split.
        """
        batch = hosts.to_host(next(iter(self.data.eval(split))))
        return {name: rows[batch["mask"]][:_EXAMPLES_IN_PICTURE] for name, rows in batch.items()}

    def captions(self, labels: Any) -> list[str] | None:
        """Returns the class name of each label, or None if there are no labels or no class names.

        Args:
            labels: An array of class numbers, or None.
        """
        names = self.data.info.class_names
        return None if labels is None or names is None else [names[label] for label in labels.tolist()]

    def images(self, batch: Batch) -> jax.Array:
        """Returns a batch's images as `(B, H, W, C)` floats from -1 to 1, for drawing.

        The default is `batch["image"]`. Override it if your batches hold images in another form.

        Args:
            batch: A batch, after its transform.
        """
        return batch["image"]


def load_recipe(task: Task) -> Recipe:
    """Calls a task's `load_data`, and raises a RunError if the result does not follow the config."""
    options = {name: task.config[name] for name in ("batch_size", "seed", "data_dir")}
    order = parse_order(task.config.order)
    if order:
        options["order"] = order
    with default_antialias(task.config.antialias):
        data = task.load_data(**options, sharding=hosts.by_rows())
    name = type(task).__name__
    if not isinstance(data, Recipe):
        raise RunError(f"{name}.load_data must return an ip.recipes.Recipe, not a {type(data).__name__}.")
    if data.train.batch_size != options["batch_size"]:
        raise RunError(
            f"{name}.load_data made batches of {data.train.batch_size}, but config.batch_size is "
            f"{options['batch_size']}. Pass its **options on to the recipe."
        )
    if order and data.train.order != order:
        raise RunError(f"{name}.load_data did not use config.order. Pass its **options on to the recipe.")
    if not task.config.antialias:
        _check_keeps_filter(task, data)
    return data


def _check_keeps_filter(task: Task, data: Recipe) -> None:
    """Rejects a resize that was made before `load_data` was called, and so missed `config.antialias`."""
    for step in bilinear_resizes(data.train.transform, data.eval("train").transform):
        if step.antialias is None:
            message = (
                f"config.antialias is False, as it is for any run of release 0.2, but {step} was made "
                f"outside {type(task).__name__}.load_data, and so antialiases. Give it antialias=False."
            )
            raise RunError(message if task.run_context.is_new else f"{message} {HOW_TO_USE_CHANGED_CODE}")
