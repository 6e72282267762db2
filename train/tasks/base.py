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
    """Generated images on -1 to 1, with their classes if the model takes any."""

    images: jax.Array
    labels: np.ndarray | None


class RunContext(NamedTuple):
    """What a task is told about its run, beside the config.

    Attributes:
        code: Imports the user's code that the config names.
        is_new: Whether the run has yet to start. A run that has started is never refused for the settings
            and data that it began with.
        spec: The `spec` that the run saved, if any.
        saved_data: Makes a stand-in for the result of `load_data`, if the run is opened without its data.
    """

    code: UserCode
    is_new: bool = True
    spec: dict[str, Any] | None = None
    saved_data: Callable[["Task"], Any] | None = None


class Task(abc.ABC):
    """What a run learns: its data, model, loss, metrics and pictures.

    A subclass must define `load_data`, `create_model` and `score`. The other methods are optional.

    A run that is loaded does not call `load_data`. It has `self.data.info`, `self.image_shape` and
    `self.spec`. A task whose `load_data` sets attributes is the exception: loading its run needs the data.

    Attributes:
        config: The run's config, with its unset fields worked out.
        data: The recipe that `load_data` returned.
        answers: What a row of `predict` holds: "values"; the probability of each class, for one
            "class" or for any number of "classes"; a "label_map"; or "boxes".
        headline: The metric that `keep_best=True` goes by.
        starts_fitted: Whether the model is worth keeping before any step, for `keep_best`.
        free_fields: The task's own config fields that may change when a run resumes.
        path_fields: The task's own config fields that may also differ from host to host.
        set_by_load_data: The names of the attributes that `load_data` set.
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
        self.set_by_load_data = [
            name for name, value in vars(self).items() if name not in before or before[name] is not value
        ]
        self.data = data

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns values for the fields that are unset, by their dotted names.

        A resumed run keeps its resize filter. An override should add to this result.

        Args:
            config: The config as the user gave it.
            saved: The config of the run that is resumed, or None for a new run.
        """
        return {"antialias": saved["antialias"]} if saved else {}

    def create_spec(self) -> dict[str, Any]:
        """Returns what the trained model needs to know about its data, such as a mean. JSON must hold it.

        It is called once for a run. Read the result from `self.spec`, where arrays and tuples are lists.
        """
        return {}

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """The result of `create_spec` from when the run started."""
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
        """Returns the task's recipe.

        Pass `options` on to it. They are `batch_size`, `seed`, `data_dir`, `sharding`, and `order` if the
        config has one.
        """

    @abc.abstractmethod
    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """Returns a new model. It is called under `jit`."""

    @abc.abstractmethod
    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Returns metrics with one value for each example. Training minimises the mean of "loss".

        Floats and booleans are averaged. Integers, and whatever has a name that starts with "_", are
        kept row by row for `summarize`.
        """

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        """Returns pictures by name, for a person to judge the model by."""
        return {}

    def load_starting_weights(self, model: Any) -> None:  # noqa: B027
        """Fills a new run's model in place, as with pretrained weights, unless the run has `init_from`."""

    def start_from_data(self, model: Any) -> None:  # noqa: B027
        """Initializes a new run's model from the data, in place, after `load_starting_weights`.

        The model is on the devices. Every process calls this, so it may run batches. After `init_from`, it is
        called only if the task `starts_fitted`.
        """

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Returns the metrics of a whole split, from the rows that `score` kept."""
        return {}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Returns each split's metrics that are not means of `score`."""
        return {}

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        """Returns a new image for each number. If the model takes a class, the numbers cycle over those."""
        raise RunError(f"A {self.config.task} run makes no samples. Try --mode=eval.")

    @property
    def example_captions(self) -> list[str] | None:
        """The captions to sample from where the user gives none, or None if the model takes no caption."""
        return None

    def sample_for_captions(self, model: Any, key: jax.Array, captions: Sequence[str]) -> jax.Array:
        """Returns a new image on -1 to 1 for each caption. A task that has `example_captions` defines it."""
        raise NotImplementedError

    def embed_texts(self, model: Any, texts: Sequence[str]) -> np.ndarray:
        """Returns a vector for each text, in the space of the vectors that `predict` gives for images."""
        raise RunError(f"A {self.config.task} run has no text tower. Only a siglip run embeds texts.")

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        """Returns each example's answer, for predicting and exporting. The batch's labels are blank."""
        raise RunError(
            f"The task {self.config.task} makes no predictions. To predict or export, a task needs the "
            "method predict(self, model, batch)."
        )

    def unused_fields(self) -> dict[str, str]:
        """Returns the config's fields or groups that have no effect on this run, each with the reason.

        A run in which the user has changed one of them is refused.
        """
        return {}

    def other_inputs(self) -> dict[str, str]:
        """Returns a digest, by name, of whatever else the run is trained on, for resuming to compare."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Returns the entries of results.json that say which data the results are for."""
        return {"dataset": self.data.info.name, "generated": self.data.info.generated}

    @property
    def class_names(self) -> list[str] | None:
        """The name of each column of `predict`, or None if the columns have no names."""
        return self.data.info.class_names

    @functools.cached_property
    def num_classes(self) -> int:
        """How many classes or targets the model is made for. `init_from` finds the head by changing it."""
        return self.data.info.num_classes or 0

    @functools.cached_property
    def abstract_model(self) -> Any:
        """The abstract model, which has shapes and dtypes in place of its arrays."""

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
        """One example's (H, W, C) after the transform."""
        return jax.eval_shape(self.images, self.data.train.iterate().element_spec).shape[1:]

    def examples_to_draw(self, split: str) -> Batch:
        """Returns a split's first few examples, on the host."""
        batch = hosts.to_host(next(iter(self.data.eval(split))))
        return {name: rows[batch["mask"]][:_EXAMPLES_IN_PICTURE] for name, rows in batch.items()}

    def captions(self, labels: Any) -> list[str] | None:
        """Returns the labels' class names, or None if there are no labels or no classes."""
        names = self.data.info.class_names
        return None if labels is None or names is None else [names[label] for label in labels.tolist()]

    def images(self, batch: Batch) -> jax.Array:
        """Returns a batch's inputs as (B, H, W, C) on -1 to 1, for drawing."""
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
    """Refuses a step that was made before `load_data` was called, and so missed `config.antialias`."""
    for step in bilinear_resizes(data.train.transform, data.eval("train").transform):
        if step.antialias is None:
            message = (
                f"config.antialias is False, as it is for any run of release 0.2, but {step} was made "
                f"outside {type(task).__name__}.load_data, and so antialiases. Give it antialias=False."
            )
            raise RunError(message if task.run_context.is_new else f"{message} {HOW_TO_USE_CHANGED_CODE}")
