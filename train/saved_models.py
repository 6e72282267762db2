"""Reads the weights of an earlier run or of its export, without running any code that they name."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from input_pipeline import support
from input_pipeline.support import AnyPath
from train import hosts, models, workdir
from train.checkpoints import Checkpoints, has_checkpoints
from train.config_fields import is_import_path, kind_of
from train.errors import RunError
from train.serialization import to_json
from train.state import by_name, is_key

EXPORT_WEIGHTS, EXPORT_METADATA = (
    ".safetensors",
    ".classes.json",
)  # The suffixes of the files beside NAME.jax.
PLAIN_SCALE = [[0.5], [0.5]]  # This gives pixels from -1 to 1.


class Architecture(NamedTuple):
    """Describes a built-in task's model, beyond the shapes of its weights.

    Attributes:
        task: The built-in task that it was made for.
        name: The name of a built-in model, or the import path of a user's.
        arguments: Its keyword arguments.
        input_shape: One input's (H, W, C), or None for a run that has no task.json.
        scale: For a model that classifies images, the mean and the standard deviation that normalize
            pixels from 0 to 1. Each has one value, or one for each channel.
    """

    task: str
    name: str
    arguments: dict[str, Any]
    input_shape: list[int] | None
    scale: list[list[float]] | None


def architecture_of(
    config: Mapping[str, Any], spec: Mapping[str, Any], image_shape: Sequence[int] | None
) -> Architecture | None:
    """Returns the architecture that a config and its task's `spec` stand for, or None for a user's task."""
    kind, scale = kind_of(config), None
    if kind is None:
        return None
    name = config["model"]
    arguments = config["model_args"] if is_import_path(name) else config.get(name)
    if kind in ("classification", "simclr", "siglip"):
        scale = PLAIN_SCALE
    elif kind == "transfer":
        pretrained = _pretrained_architecture(config, spec)
        scale = pretrained.scale
        if not is_import_path(name):
            name, arguments = pretrained.name, pretrained.arguments
        if image_shape:
            image_shape = [*image_shape[:2], pretrained.input_shape[-1] if pretrained.input_shape else 3]
    return Architecture(*to_json([kind, name, arguments, image_shape, scale]))


def _pretrained_architecture(config: Mapping[str, Any], spec: Mapping[str, Any]) -> Architecture:
    if spec.get("earlier"):
        return Architecture(**spec["earlier"]["architecture"])
    if vit := spec.get("vit"):
        return Architecture("transfer", "class_token_vit", vit["arguments"], None, [vit["mean"], vit["std"]])
    return Architecture(
        "transfer", "resnet", config["resnet"], None, [[*models.IMAGENET_MEAN], [*models.IMAGENET_STD]]
    )


def is_saved_model(location: str) -> bool:
    """Returns whether a path or an address is a workdir or an export, and not some published weights."""
    path = support.as_path(location)
    return workdir.is_workdir(path) or bool(_exports_at(path))


class SavedModel:
    """The model of an earlier run or of its export.

    Args:
        location: A workdir, an export's NAME.jax or NAME.safetensors, or a folder with one export.

    Attributes:
        class_names: The classes or targets that it was trained on, if those are known.
        architecture: Its architecture, if that is known.

    Raises:
        RunError: If there is no run with a checkpoint there, and not exactly one export.
    """

    class_names: list[str] | None = None
    architecture: Architecture | None = None

    def __init__(self, location: str) -> None:
        self.location, self._path = location, support.as_path(location)
        self._is_run = workdir.is_workdir(self._path)
        if self._is_run:
            self._describe_run()
        else:
            self._describe_export()

    def _describe_run(self) -> None:
        run = workdir.read_earlier_run(workdir.locate(self._path))
        if not (run and has_checkpoints(self._path)):
            raise RunError(f"{self.location} has no checkpoint. Train there first, or give its export.")
        record = run.record or {}
        if record:
            self.class_names = record.get("class_names", support.info_from_json(record["info"]).class_names)
        if run.config:
            self.architecture = architecture_of(run.config, record.get("spec", {}), record.get("image_shape"))

    def _describe_export(self) -> None:
        exports = _exports_at(self._path)
        if len(exports) > 1:
            raise RunError(f"{self.location} has several exports. Name one of them, such as {exports[0]}.")
        if not exports:
            raise RunError(
                f"{self.location} is neither a run's workdir nor an export, which has NAME{EXPORT_WEIGHTS} "
                f"and NAME{EXPORT_METADATA}. Check the path. Published weights go in the `pretrained` of "
                "configs/transfer.py."
            )
        self._path = exports[0]
        metadata = self._read_beside(EXPORT_METADATA, json.loads)
        self.class_names = metadata.get("class_names")
        if metadata.get("architecture"):
            self.architecture = Architecture(**metadata["architecture"])

    def _read_beside(self, suffix: str, parse: Any) -> Any:
        file = self._path.with_suffix(suffix)
        try:
            return parse(support.read_file(file) or b"")
        except (ValueError, safetensors.SafetensorError) as error:
            raise RunError(f"{file} is missing or damaged ({error}). Export the run again.") from None

    @functools.cached_property
    def weights(self) -> tuple[dict[str, np.ndarray], int | None]:
        """The arrays that gave the run's results, by name, and for a workdir their step.

        Every process must read this property.
        """
        if not self._is_run:
            return self._read_beside(EXPORT_WEIGHTS, _load_tensors), None
        with contextlib.closing(Checkpoints(self._path, read_only=True)) as checkpoints:
            restored = checkpoints.restore()
        if restored is None:
            raise RunError(f"{self.location} has no complete checkpoint yet. Train there first.")
        state = restored[0].best_or_latest()
        params, statistics = state.weights
        arrays = {name: x for name, x in (by_name(params) | by_name(statistics)).items() if not is_key(x)}
        return hosts.to_host(arrays), int(state.step)

    def digest(self) -> str:
        """Returns a SHA-256 of the weights."""
        digest = hashlib.sha256()
        for name, array in sorted(self.weights[0].items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()


def _load_tensors(content: bytes) -> dict[str, np.ndarray]:
    """Parses a safetensors file. That library reads bfloat16 from a file, but not from bytes."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights")
        file.write_bytes(content)
        return safetensors.numpy.load_file(file)


def _exports_at(path: AnyPath) -> list[AnyPath]:
    """Returns the weights' file of the export that a path names, or of each export in a folder."""
    if names := workdir.names_in(path):
        stems = [name.removesuffix(EXPORT_METADATA) for name in names if name.endswith(EXPORT_METADATA)]
        return [path / (stem + EXPORT_WEIGHTS) for stem in stems]
    has_metadata = path.suffix and path.with_suffix(EXPORT_METADATA).name in workdir.names_in(path.parent)
    return [path.with_suffix(EXPORT_WEIGHTS)] if has_metadata else []
