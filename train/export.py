"""A finished model as files that need nothing of ours."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

import input_pipeline as ip
from input_pipeline import support
from train import hosts as mesh
from train import workdir
from train.errors import RunError
from train.predict_inputs import Frame, Numbered
from train.task_spec import evaluation_of
from train.tasks.base import Task

# A finished model as one pure function of pixels, which predicting and exporting share.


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


# A finished model as files that need nothing of ours.


_DEFAULT_NAME = "model.jax"
_PLATFORMS = ("cpu", "cuda", "tpu")

_log = logging.getLogger(__name__)


def export(task: Task, predictor: Predictor, path: str | Path) -> Path:
    is_folder = str(path).endswith("/") or support.local_path(path).is_dir()
    file = support.local_path(path) / _DEFAULT_NAME if is_folder else support.local_path(path)
    if file.suffix in (".safetensors", ".json"):
        raise ValueError(f"{file.name} would be the name of a file beside the model. End it in .jax.")
    weights_file, about_file = file.with_suffix(".safetensors"), file.with_suffix(".classes.json")
    if weights_file.name in (names := support.names_in(file.parent)) and about_file.name not in names:
        raise ValueError(
            f"Exporting would replace {support.shown(weights_file)}, which is not from an earlier export. "
            "Choose another name or folder."
        )
    weights, frame = jax.tree.map(_on_host, predictor.weights), predictor.frame
    # Each image goes through as a batch of one, so a model may use len(x), which a symbolic size refuses.
    answer = jax.jit(jax.vmap(lambda image: predictor.answer(weights, image[None])[0]))
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *frame.shape), frame.dtype)
    try:
        exported = jax.export.export(answer, platforms=_PLATFORMS)(images)
    except (NotImplementedError, ValueError) as error:
        if "callback" not in str(error).lower():
            raise
        raise ValueError(
            "An export cannot hold Python, but this run's evaluation calls some, as map_numpy does. Write "
            "that step with map_examples, or use run.predict."
        ) from None
    tensors = {
        "/".join(map(str, names)): np.array(jax.tree.leaves(variable)[0], order="C")
        for names, variable in nnx.to_flat_state(nnx.filter_state(weights, nnx.Not(nnx.RngState)))
    }
    about = {
        "class_names": task.class_names,
        "answers": task.answers,
        "image_shape": frame.shape,
        "dtype": str(frame.dtype),
        "framing": list(map(repr, frame.steps.steps)),
    }
    workdir.write(file, bytes(exported.serialize()))
    workdir.write_json(about_file, about)
    workdir.write(weights_file, safetensors.numpy.save(tensors))
    _log.info(
        "Wrote %s, which takes %s images of shape %s, with its weights and class names beside it.",
        *(support.shown(file), frame.dtype, images.shape),
    )
    return file


def _on_host(array: jax.Array) -> Any:
    """So that the export is for one device, whatever the mesh."""
    if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.device_put(mesh.to_host(array))
    return jax.random.wrap_key_data(_on_host(jax.random.key_data(array)), impl=jax.random.key_impl(array))
