"""A finished model as one pure function of pixels, which predicting and exporting share."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import input_pipeline as ip
from train.errors import RunError
from train.finished.framing import Frame, Numbered
from train.machines import mesh
from train.records.task_spec import evaluation_of
from train.tasks.base import Task


class Predictor:
    """The model behind the evaluation chain, less the steps that frame a photo.

    Attributes:
        frame: What `answer` takes.
        weights: The model's variables.
        outline: The shape and dtype of the answer for a batch of one.
    """

    def __init__(self, task: Task, model: nnx.Module) -> None:
        if type(task).predict is Task.predict:
            task.predict(model, {})  # which says why not
        transform, raw = evaluation_of(task.data)
        if "image" not in raw["fields"]:
            raise RunError("Only a run whose source has the field 'image' predicts. Call run.model yourself.")
        self._task, (self._graph, self.weights) = task, nnx.split(model)
        framing, rest = transform.steps[: raw["steps_done"]], transform.steps[raw["steps_done"] :]
        self._transform, pixel_range = ip.chain(*rest), task.data.info.pixel_range
        blank = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in raw["fields"].items()}
        shape, dtype = blank["image"].shape[1:], blank["image"].dtype
        is_full_size = task.answers == "label_map"  # a mask has its photo's size
        store_size = None if is_full_size else task.config.get("photos.store_size")
        self.frame = Frame(shape, dtype, pixel_range, ip.chain(*framing), store_size)
        source, sharding = ip.from_arrays(blank, pixel_range=pixel_range), mesh.by_rows()
        batch, draws = mesh.to_host(ip.Loader(source, sharding.mesh.size, sharding=sharding).raw(0))
        self._blank = jax.tree.map(lambda rows: rows[0], ({**batch, "mask": np.ones(1, bool)}, draws))
        self._compiled = jax.jit(self.answer)
        self.outline = self._compiled.eval_shape(self.weights, blank["image"])
        if getattr(self.outline, "shape", ())[:1] != (1,):
            raise RunError(
                f"{type(task).__name__}.predict must return one array, with a row for each example."
            )

    def answer(self, weights: Any, images: jax.Array) -> jax.Array:
        """A step that draws gives every image the same draws, so that no answer depends on its place."""
        batch, draws = jax.tree.map(lambda row: jnp.broadcast_to(row, (len(images), *row.shape)), self._blank)
        model = nnx.merge(self._graph, weights, copy=True)
        return self._task.predict(model, self._transform({**batch, "image": images}, draws))

    def rows_for(self, count: int) -> int:
        """A batch size that training had room for. As a power of two, it is seldom compiled afresh."""
        config, devices = self._task.config, mesh.by_rows().mesh.size
        most = config.batch_size // config.accumulation_steps
        return devices * -(-min(most, 1 << (count - 1).bit_length()) // devices)

    def answers(self, framed: Iterable[Numbered], rows: int) -> Iterator[Numbered]:
        for places, images in framed:
            padded = np.pad(images, [(0, rows - len(images)), (0, 0), (0, 0), (0, 0)])
            batch = jax.make_array_from_callback(padded.shape, mesh.by_rows(), padded.__getitem__)
            yield places, mesh.to_host(self._compiled(self.weights, batch))[: len(places)]
