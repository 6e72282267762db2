"""An export is a trained model in files that need neither this package nor your code.

`--mode=export` writes one to `export/` in the workdir, or to `--output`. `Run.export` does the same from
Python. Any run that can predict can be exported, unless its evaluation transform calls Python, as `map_numpy`
does. An export has three files:

- `NAME.jax` is the prediction function, serialized with `jax.export`. It contains the weights and the
  normalization, and takes any batch size. It is exported for CPU, CUDA and TPU, but has been tested only on
  CPU.
- `NAME.safetensors` has the weights, named by their paths in the model, such as `head/kernel`.
- `NAME.classes.json` describes the model. It has the `class_names`, the kind of output under `answers`, the
  `image_shape` and `dtype` of the input, and the resizing steps under `framing`. It also has the
  `architecture`, which lets another run start from the export, and for a detector the `category_ids`.

To run an export, you need only `pip install jax flatbuffers`:

```python
from pathlib import Path

import jax
import numpy as np

model = jax.export.deserialize(bytearray(Path("export/model.jax").read_bytes()))
probabilities = model.call(np.zeros((5, 32, 32, 3), np.uint8))
```

**Inputs.** The function takes a batch of images of the shape `image_shape`. They are uint8, unless the run
was trained on high-bit-depth or float images, which keep their dtype. Convert your images to that number of
channels, and bring them to that size with the steps in `framing`, such as a resize of the short side and a
centre crop.

**Outputs.** The function returns one array, with a row for each image. A detector's has the shape
`(B, 100, 6)`. Each box has its left, top, right and bottom edges in the input image, its score, and its
class. The class is -1 in an unused slot. A SigLIP export holds only the image tower.

An export overwrites an earlier export of the same name, but never another `.safetensors` file. JAX guarantees
that its later releases can read an export for only about six months, so keep the workdir too.
"""

# This module turns a trained model into one pure function of pixels, which predicting uses too.

import logging
import math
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
from train import hosts, workdir
from train.errors import RunError
from train.predict_inputs import IndexedBatch, Preprocessor
from train.saved_models import EXPORT_METADATA, EXPORT_WEIGHTS
from train.state import by_name, is_key
from train.task_spec import eval_transform_and_inputs
from train.tasks.base import Task
from train.tasks.starting_weights import architecture_in

_DEFAULT_NAME = "model.jax"
_PLATFORMS = ("cpu", "cuda", "tpu")
_CALLS_PYTHON = (
    "An export cannot hold Python, but this run's evaluation calls some, as map_numpy does. Write that step "
    "with map_examples, or use run.predict."
)

_log = logging.getLogger(__name__)


class Predictor:
    """Applies the evaluation chain and then the model, for both predicting and exporting.

    It leaves out the chain's first steps, which resize and crop an encoded image: `preprocessor` has those.

    Attributes:
        preprocessor: Brings a user's images to the shape and dtype that `apply` takes.
        weights: The model's variables.
        output_spec: The shape and dtype of the prediction for a batch of one.
        calls_numpy: Whether the rest of the chain has a `map_numpy`, and so cannot run under `jit`.
    """

    def __init__(self, task: Task, model: nnx.Module) -> None:
        if type(task).predict is Task.predict:
            task.predict(model, {})  # This raises the error that says why the task cannot predict.
        transform, raw = eval_transform_and_inputs(task.data)
        if "image" not in raw["fields"]:
            raise RunError("Only a run whose source has the field 'image' predicts. Call run.model yourself.")
        self._task = task
        self._graph, self.weights = nnx.split(model)
        framing = ip.chain(*transform.steps[: raw["steps_done"]])
        self._transform = ip.chain(*transform.steps[raw["steps_done"] :])
        blank = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in raw["fields"].items()}
        image, pixel_range = blank["image"], task.data.info.pixel_range
        keeps_size = task.answers in ("label_map", "boxes")  # Those are in the original image's pixels.
        store_size = None if keeps_size else task.config.get("photos.store_size")
        self.preprocessor = Preprocessor(image.shape[1:], image.dtype, pixel_range, framing, store_size)
        source, sharding = ip.from_arrays(blank, pixel_range=pixel_range), hosts.by_rows()
        batch, draws = hosts.to_host(ip.Loader(source, sharding.mesh.size, sharding=sharding).raw(0))
        self._blank = jax.tree.map(lambda rows: rows[0], ({**batch, "mask": np.ones(1, bool)}, draws))
        self.calls_numpy = any(
            isinstance(step, ip.map_numpy) for step in support.steps_within(self._transform)
        )
        self._compiled = jax.jit(self._predict if self.calls_numpy else self.apply)
        self.output_spec = self._compiled.eval_shape(self.weights, self._input_of_compiled(image))
        if getattr(self.output_spec, "shape", ())[:1] != (1,):
            raise RunError(
                f"{type(task).__name__}.predict must return one array, with a row for each example."
            )

    def apply(self, weights: Any, images: jax.Array) -> jax.Array:
        """Predicts for a batch. All images get the same random draws, so no result depends on its row."""
        return self._predict(weights, self._transformed(images))

    def _transformed(self, images: Any) -> dict[str, jax.Array]:
        batch, draws = jax.tree.map(lambda row: jnp.broadcast_to(row, (len(images), *row.shape)), self._blank)
        return self._transform({**batch, "image": images}, draws)

    def _predict(self, weights: Any, batch: dict[str, jax.Array]) -> jax.Array:
        predictions = self._task.predict(nnx.merge(self._graph, weights, copy=True), batch)
        if self._task.answers != "boxes":
            return predictions
        boxes = support.boxes_before(self._transform, predictions[..., :4], *self.preprocessor.shape[:2])
        return jnp.concatenate([boxes, predictions[..., 4:]], axis=-1)

    def _input_of_compiled(self, images: np.ndarray) -> Any:
        return jax.device_get(self._transformed(images)) if self.calls_numpy else images

    def batch_size_for(self, count: int) -> int:
        """Returns a batch size that training had room for. Powers of two keep recompilation rare."""
        config, devices = self._task.config, hosts.by_rows().mesh.size
        largest = config.batch_size // config.accumulation_steps
        power_of_two = 1 << (count - 1).bit_length()
        return devices * math.ceil(min(largest, power_of_two) / devices)

    def predict_batches(self, batches: Iterable[IndexedBatch], batch_size: int) -> Iterator[IndexedBatch]:
        """Yields each batch's indices with its predictions."""
        for indices, images in batches:
            padded = np.pad(images, [(0, batch_size - len(images)), (0, 0), (0, 0), (0, 0)])
            batch = jax.tree.map(
                lambda rows: jax.make_array_from_callback(rows.shape, hosts.by_rows(), rows.__getitem__),
                self._input_of_compiled(padded),
            )
            yield indices, hosts.to_host(self._compiled(self.weights, batch))[: len(indices)]


def export(task: Task, predictor: Predictor, path: str | Path) -> support.AnyPath:
    """Writes the predictor as a `jax.export` file, with its weights and class names. See `Run.export`."""
    file = support.as_path(path)
    if str(path).endswith("/") or (isinstance(file, Path) and file.is_dir()):
        file /= _DEFAULT_NAME
    if file.suffix in (".safetensors", ".json"):
        raise ValueError(f"{file.name} would be the name of a file beside the model. End it in .jax.")
    weights_file, metadata_file = file.with_suffix(EXPORT_WEIGHTS), file.with_suffix(EXPORT_METADATA)
    existing = support.names_in(file.parent)
    if weights_file.name in existing and metadata_file.name not in existing:
        raise ValueError(
            f"Exporting would replace {weights_file}, which is not from an earlier export. "
            "Choose another name or folder."
        )
    if predictor.calls_numpy:
        raise ValueError(_CALLS_PYTHON)
    weights = jax.tree.map(_to_one_device, predictor.weights)
    inputs = predictor.preprocessor
    # Each image goes through as a batch of one, so a model may use len(x), which fails on a symbolic size.
    function = jax.jit(jax.vmap(lambda image: predictor.apply(weights, image[None])[0]))
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *inputs.shape), inputs.dtype)
    try:
        exported = jax.export.export(function, platforms=_PLATFORMS)(images)
    except (NotImplementedError, ValueError) as error:
        if "callback" not in str(error).lower():
            raise
        raise ValueError(_CALLS_PYTHON) from None
    variables = by_name(nnx.filter_state(weights, nnx.Not(nnx.RngState)))
    tensors = {name: np.array(array, order="C") for name, array in variables.items()}
    architecture = architecture_in(task)
    metadata = {
        "class_names": task.class_names,
        "answers": task.answers,
        "image_shape": inputs.shape,
        "dtype": str(inputs.dtype),
        "framing": list(map(repr, inputs.framing.steps)),
        "architecture": architecture._asdict() if architecture else None,
        **({"category_ids": task.data.info.category_ids} if task.answers == "boxes" else {}),
    }
    workdir.write(file, bytes(exported.serialize()))
    workdir.write_json(metadata_file, metadata)
    workdir.write(weights_file, safetensors.numpy.save(tensors))
    message = "Wrote %s, which takes %s images of shape %s, with its weights and class names beside it."
    _log.info(message, file, inputs.dtype, images.shape)
    return file


def _to_one_device(array: jax.Array) -> Any:
    """Gathers an array, so that the export is for one device whatever the run's mesh."""
    if not is_key(array):
        return jax.device_put(hosts.to_host(array))
    key_data = _to_one_device(jax.random.key_data(array))
    return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(array))
