"""What the train loop asks of a task."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL.Image import Image

from input_pipeline.recipes import Recipe
from train.errors import RunError
from train.machines import mesh

Batch = dict[str, jax.Array]
Scores = dict[str, Any]


_EXAMPLES_IN_PICTURE = 32


class Samples(NamedTuple):
    images: jax.Array  # on -1 to 1
    labels: np.ndarray | None


class Task(abc.ABC):
    """Write `load_data`, `create_model` and `score`. The other methods are optional.

    Attributes:
        free_fields: The task's config fields that may change when a run resumes.
        path_fields: Those that may also differ from host to host.
    """

    free_fields: tuple[str, ...] = ()
    path_fields: tuple[str, ...] = ()

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        options = {name: config[name] for name in ("batch_size", "seed", "data_dir")}
        self.data = self.load_data(**options, sharding=mesh.by_rows())

    @abc.abstractmethod
    def load_data(self, **options: Any) -> Recipe:
        """Calls a recipe, passing on `options`."""

    @abc.abstractmethod
    def create_model(self, rngs: nnx.Rngs) -> nnx.Module: ...

    @abc.abstractmethod
    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Metrics with one value for each example. Training minimises the mean of "loss".

        Floats are averaged. Integers are kept, row by row, for `summarize`.
        """

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        """What a person should look at to judge the model."""
        return {}

    def load_starting_weights(self, model: Any) -> None:  # noqa: B027
        """Changes a new run's model in place."""

    def summarize(self, rows: dict[str, np.ndarray]) -> Scores:
        """Metrics made from the integers that `score` gave for a whole split."""
        return {}

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Each split's metrics that are not means of `score`."""
        return {}

    def sample(self, model: Any, key: jax.Array, numbers: np.ndarray) -> Samples:
        """New images, one for each number. Where a model takes a class, the numbers go round them."""
        raise RunError(f"A {self.config.task} run makes no samples. Try --mode=eval.")

    def predictor(self, model: Any) -> Callable[[Batch], np.ndarray]:
        """A function from a batch to each row's class probabilities."""
        raise RunError(f"--mode=predict needs a classifier, but this is a {self.config.task} run.")

    def unused_fields(self) -> dict[str, str]:
        """The config's fields, or groups, that have no effect on this run, each with the reason."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What results are results of."""
        return {"dataset": self.data.info.name, "generated": self.data.info.generated}

    @functools.cached_property
    def outline(self) -> Any:
        """The model, with shapes in place of its arrays."""
        return nnx.eval_shape(lambda: self.create_model(nnx.Rngs(0)))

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
