"""What the train loop asks of a task."""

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
from train import hosts as mesh
from train.errors import RunError
from train.serialization import to_json
from train.tasks.data import order_of
from train.user_code import UserCode

Batch = dict[str, jax.Array]
Scores = dict[str, Any]


_EXAMPLES_IN_PICTURE = 32

# Models are made under `jit`. NNX takes a module's bare array, such as a table of positions, for data, but
# unless it is told, not the tracer that stands for one.
jax.eval_shape(lambda tracer: nnx.register_data_type(type(tracer)) and None, 0)


class Samples(NamedTuple):
    images: jax.Array  # on -1 to 1
    labels: np.ndarray | None


class RunContext(NamedTuple):
    """What a task is told about its run, beside the config.

    Attributes:
        code: Imports the user's code that the config names.
        is_new: Whether the run has yet to start. One that has started is not refused for what it began with.
        spec: The `spec` that the run saved, if any.
        saved_data: For a run that is opened without its data, makes what stands for `load_data`'s result.
    """

    code: UserCode
    is_new: bool = True
    spec: dict[str, Any] | None = None
    saved_data: Callable[["Task"], Any] | None = None


class Task(abc.ABC):
    """Write `load_data`, `create_model` and `score`. The other methods are optional.

    A run that is loaded does not call `load_data`. It has `self.data.info`, `self.image_shape` and
    `self.spec`. A task whose `load_data` sets attributes is the exception: loading its run needs the data.

    Attributes:
        config: The run's, with its unset fields worked out.
        data: What `load_data` gave.
        answers: What a row of `predict` holds: "values"; the probability of each class, for one
            "class" or for any number of "classes"; or a "label_map".
        headline: The metric that `keep_best=True` goes by.
        starts_fitted: Whether the model is worth keeping before any step, for `keep_best`.
        free_fields: The task's own config fields that may change when a run resumes.
        path_fields: Those that may also differ from host to host.
        set_by_load_data: The names of the attributes that `load_data` set.
    """

    run_context: RunContext  # `create_task` sets it
    data: Recipe
    answers = "values"
    headline = "loss"
    starts_fitted = False
    free_fields: tuple[str, ...] = ()
    path_fields: tuple[str, ...] = ()

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        before = dict(vars(self))
        data = (self.run_context.saved_data or load_recipe)(self)
        self.set_by_load_data = [k for k, v in vars(self).items() if k not in before or before[k] is not v]
        self.data = data

    @classmethod
    def derive_fields(cls, config: ConfigDict, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns values, by dotted name, for fields that are unset. `saved` is a resumed run's config."""
        return {}

    def create_spec(self) -> dict[str, Any]:
        """Returns what the trained model needs to know about its data, such as a mean. JSON must hold it.

        It is called once for a run. Read the result from `self.spec`, where arrays and tuples are lists.
        """
        return {}

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """What `create_spec` gave when the run started."""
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
        """Makes a recipe, passing on `options`: `batch_size`, `seed`, `data_dir`, `sharding`, any `order`."""

    @abc.abstractmethod
    def create_model(self, rngs: nnx.Rngs) -> nnx.Module: ...

    @abc.abstractmethod
    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Metrics with one value for each example. Training minimises the mean of "loss".

        Floats and booleans are averaged. Integers, and whatever has a name that starts with "_", are
        kept row by row for `summarize`.
        """

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        """What a person should look at to judge the model."""
        return {}

    def load_starting_weights(self, model: Any) -> None:  # noqa: B027
        """Changes a new run's model in place."""

    def start_from_data(self, model: Any) -> None:  # noqa: B027
        """Changes it in place again, on the devices. Every process calls this, so it may run batches."""

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Metrics made from the rows that `score` kept of a whole split."""
        return {}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Each split's metrics that are not means of `score`."""
        return {}

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        """New images, one for each number. Where a model takes a class, the numbers go round them."""
        raise RunError(f"A {self.config.task} run makes no samples. Try --mode=eval.")

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        """Each example's answer, for predicting and exporting. The batch's labels are blank."""
        raise RunError(
            f"The task {self.config.task} makes no predictions. To predict or export, a task needs the "
            "method predict(self, model, batch)."
        )

    def unused_fields(self) -> dict[str, str]:
        """The config's fields, or groups, that have no effect on this run, each with the reason.

        A run in which the user has changed one of them is refused.
        """
        return {}

    def other_inputs(self) -> dict[str, str]:
        """Returns a digest, by name, of whatever else the run is trained on, for resuming to compare."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What results are results of."""
        return {"dataset": self.data.info.name, "generated": self.data.info.generated}

    @property
    def class_names(self) -> list[str] | None:
        """One for each column of `predict`, where those have names."""
        return self.data.info.class_names

    @functools.cached_property
    def outline(self) -> Any:
        """The model, with shapes in place of its arrays."""

        def create() -> nnx.Module:
            if not isinstance(model := self.create_model(nnx.Rngs(0)), nnx.Module):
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
        """A split's first few examples, on the host."""
        batch = mesh.to_host(next(iter(self.data.eval(split))))
        return {name: rows[batch["mask"]][:_EXAMPLES_IN_PICTURE] for name, rows in batch.items()}

    def captions(self, labels: Any) -> list[str] | None:
        names = self.data.info.class_names
        return None if labels is None or names is None else [names[label] for label in labels.tolist()]

    def images(self, batch: Batch) -> jax.Array:
        """A batch's inputs as (B, H, W, C) on -1 to 1, for drawing."""
        return batch["image"]


def load_recipe(task: Task) -> Recipe:
    options = {name: task.config[name] for name in ("batch_size", "seed", "data_dir")}
    options |= {"order": order} if (order := order_of(task.config.order)) else {}
    data, name = task.load_data(**options, sharding=mesh.by_rows()), type(task).__name__
    if not isinstance(data, Recipe):
        raise RunError(f"{name}.load_data must return an ip.recipes.Recipe, not a {type(data).__name__}.")
    if data.train.batch_size != options["batch_size"]:
        raise RunError(
            f"{name}.load_data made batches of {data.train.batch_size}, but config.batch_size is "
            f"{options['batch_size']}. Pass its **options on to the recipe."
        )
    if order and data.train.order != order:
        raise RunError(f"{name}.load_data did not use config.order. Pass its **options on to the recipe.")
    return data
