"""A finished model as files that need nothing of ours."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from input_pipeline import support
from train.finished.predictor import Predictor
from train.machines import mesh
from train.records import workdir
from train.tasks.base import Task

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
