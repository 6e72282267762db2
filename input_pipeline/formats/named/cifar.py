"""CIFAR-10 and CIFAR-100: the binary or the Python version, packed or unpacked."""

import dataclasses
import io
import pickle
import pickletools
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.download import Remote
from input_pipeline.formats.named.published import Published, indexed_contents
from input_pipeline.io.files import likely_folders
from input_pipeline.schema import DataError, Rows
from input_pipeline.store.shards import Contents

# Reading a pickle of NumPy arrays without running what it names or allocating what it claims.


def unpickle_arrays(data: bytes) -> Any:
    # The unpickler trusts lengths and memo numbers. Walking the opcodes first checks them.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError(f"it claims a size of {argument:,}")
    return _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()


def _empty_array(*_: object) -> np.ndarray:
    """Stands in for NumPy's own, which takes any size. The state that follows brings shape and bytes."""
    return np.empty(0, np.int8)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = module.replace("numpy.core.", "numpy._core."), name
        if wanted in {("numpy", "ndarray"), ("numpy._core.multiarray", "_reconstruct")}:
            return _empty_array
        if wanted in {("numpy", "dtype"), ("numpy._core.numeric", "_frombuffer")}:
            return super().find_class(*wanted)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")


# CIFAR-10 and CIFAR-100: the binary or the Python version, packed or unpacked.


_PIXELS = 3 * 32 * 32
_ARCHIVE_KINDS = ("binary", "python", "batches-py", "batches-py-target_archive", "python-target_archive")
_ADVICE = "Replace it with a fresh copy, or delete it to download one."


class Label(NamedTuple):
    """Where each version keeps one label field."""

    names_file: str
    pickle_key: str
    pickle_names_key: str


@dataclasses.dataclass
class Cifar(Published):
    name: str
    remote: Remote
    batches: Mapping[str, Sequence[str]]  # each split's files, as the Python version names them
    pickled_names_file: str
    labels: Mapping[str, Label]  # in the order of a binary record

    def remotes(self, split: str, folder: Path) -> list[Remote]:
        return [self.remote]

    def _versions(self, split: str) -> list[list[str]]:
        """The files that a split needs: in the binary version, and in the Python version."""
        batches, names = self.batches[split], [label.names_file for label in self.labels.values()]
        return [[*(f"{batch}.bin" for batch in batches), *names], [*batches, self.pickled_names_file]]

    def find(self, split: str, folder: Path) -> list[Path] | None:
        stem = self.remote.filename.removesuffix("binary.tar.gz")
        archives = [f"{stem}{kind}{suffix}" for kind in _ARCHIVE_KINDS for suffix in (".tar.gz", ".tar", "")]
        if folder.name in archives and folder.is_file():
            return [folder]
        for candidate in likely_folders(folder, ["cifar"]):
            for names in (*self._versions(split), *([archive] for archive in archives)):
                if all((candidate / name).is_file() for name in names):
                    return [candidate / name for name in names]
        return None

    def read(self, split: str, files: list[Path]) -> Contents:
        binary, python = self._versions(split)
        if len(files) == 1:
            origin, data = files[0], _read_archive(files[0], {*binary, *python})
        else:
            origin, data = files[0].parent, {file.name: file.read_bytes() for file in files}
        is_binary = data.keys() >= set(binary)
        if not is_binary and not data.keys() >= set(python):
            wanted = min(binary, python, key=lambda names: len(set(names) - data.keys()))
            raise DataError(f"{origin} lacks {', '.join(sorted(set(wanted) - data.keys()))}. {_ADVICE}")

        def parsed(name: str, parse: Any) -> Any:
            try:
                return parse(data.pop(name))
            except Exception as error:  # a damaged pickle can raise anything
                raise DataError(f"{origin / name} is not a CIFAR file: {error}. {_ADVICE}") from None

        if is_binary:
            parts = [parsed(f"{batch}.bin", self._binary_rows) for batch in self.batches[split]]
            names = {field: parsed(label.names_file, _lines) for field, label in self.labels.items()}
        else:
            parts = [parsed(batch, self._pickled_rows) for batch in self.batches[split]]
            names = parsed(self.pickled_names_file, self._pickled_names)
        rows = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
        return indexed_contents(split, rows, names, origin)

    def _binary_rows(self, data: bytes) -> Rows:
        length = len(self.labels) + _PIXELS
        if not data or len(data) % length:
            raise ValueError(f"its {len(data):,} bytes are not whole records of {length:,}")
        records = np.frombuffer(data, np.uint8).reshape(-1, length)
        labels = {field: records[:, column] for column, field in enumerate(self.labels)}
        return {"image": _channels_last(records[:, len(self.labels) :]), **labels}

    def _pickled_rows(self, data: bytes) -> Rows:
        batch = _unpickle(data)
        pixels = batch["data"]
        labels = {
            field: np.asarray(batch[label.pickle_key], np.int64) for field, label in self.labels.items()
        }
        if pixels.dtype != np.uint8 or any(
            pixels.shape != (len(y), _PIXELS) or y.ndim != 1 for y in labels.values()
        ):
            raise ValueError(f"it does not hold {_PIXELS:,} bytes and a label for each image")
        return {"image": _channels_last(pixels), **labels}

    def _pickled_names(self, data: bytes) -> dict[str, list[str]]:
        meta = _unpickle(data)
        return {field: list(map(_text, meta[label.pickle_names_key])) for field, label in self.labels.items()}


def _channels_last(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _lines(data: bytes) -> list[str]:
    return [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_archive(path: Path, names: set[str]) -> dict[str, bytes]:
    """Reads members into memory and extracts nothing, so an archive's own paths cannot matter."""
    data = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    data[name] = file.read()
            while archive.fileobj and archive.fileobj.read(1 << 20):  # gzip checks its CRC at the end
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise DataError(f"{path} is not a whole tar archive: {reason}. {_ADVICE}") from None
    return data


def _unpickle(data: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in unpickle_arrays(data).items()}


CIFAR10 = Cifar(
    "cifar10",
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    "batches.meta",
    {"label": Label("batches.meta.txt", "labels", "label_names")},
)
CIFAR100 = Cifar(
    "cifar100",
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    {"train": ["train"], "test": ["test"]},
    "meta",
    {
        "coarse_label": Label("coarse_label_names.txt", "coarse_labels", "coarse_label_names"),
        "label": Label("fine_label_names.txt", "fine_labels", "fine_label_names"),
    },
)
