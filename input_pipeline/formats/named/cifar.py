"""Reads CIFAR-10 and CIFAR-100, from the binary or the Python version, packed or unpacked."""

import dataclasses
import io
import pickle
import pickletools
import tarfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.download import Remote
from input_pipeline.formats.named.published import Published, contents_in_tfds_order
from input_pipeline.io.files import likely_folders
from input_pipeline.schema import DataError, Rows
from input_pipeline.store.shards import Contents

_IMAGE_BYTES = 3 * 32 * 32
_ARCHIVE_ENDINGS = ("binary", "python", "batches-py", "batches-py-target_archive", "python-target_archive")
_ADVICE = "Replace it with a fresh copy, or delete it to download one."


class LabelKeys(NamedTuple):
    """Says where each version of the files keeps one label field.

    Attributes:
        names_file: The binary version's text file of class names.
        pickle_key: The key of the labels in the Python version's batches.
        pickle_names_key: The key of the class names in the Python version's metadata file.
    """

    names_file: str
    pickle_key: str
    pickle_names_key: str


@dataclasses.dataclass
class Cifar(Published):
    """CIFAR-10 or CIFAR-100.

    Attributes:
        name: The name that `load` takes.
        remote: The archive of the binary version.
        batches: Each split's files, as the Python version names them. The binary version adds ".bin".
        pickled_names_file: The Python version's metadata file, which holds the class names.
        labels: The label fields, in the order in which a binary record holds them.
    """

    name: str
    remote: Remote
    batches: Mapping[str, Sequence[str]]
    pickled_names_file: str
    labels: Mapping[str, LabelKeys]

    def remotes(self, split: str, folder: Path) -> list[Remote]:
        return [self.remote]

    def find(self, split: str, folder: Path) -> list[Path] | None:
        stem = self.remote.filename.removesuffix("binary.tar.gz")
        archives = [
            stem + ending + suffix for ending in _ARCHIVE_ENDINGS for suffix in (".tar.gz", ".tar", "")
        ]
        if folder.name in archives and folder.is_file():
            return [folder]
        file_sets = [*self._file_names(split), *([archive] for archive in archives)]
        for candidate in likely_folders(folder, ["cifar"]):
            for names in file_sets:
                if all((candidate / name).is_file() for name in names):
                    return [candidate / name for name in names]
        return None

    def read(self, split: str, files: list[Path]) -> Contents:
        binary_files, python_files = map(set, self._file_names(split))
        if len(files) == 1:
            origin = files[0]
            data = _read_archive(origin, binary_files | python_files)
        else:
            origin = files[0].parent
            data = {file.name: file.read_bytes() for file in files}
        is_binary = binary_files.issubset(data)
        if missing := min(binary_files.difference(data), python_files.difference(data), key=len):
            raise DataError(f"{origin} lacks {', '.join(sorted(missing))}. {_ADVICE}")

        def parse(name: str, parser: Callable[[bytes], Any]) -> Any:
            try:
                return parser(data.pop(name))
            except Exception as error:  # A damaged pickle can raise anything.
                raise DataError(f"{origin / name} is not a CIFAR file: {error}. {_ADVICE}") from None

        if is_binary:
            parts = [parse(f"{batch}.bin", self._binary_rows) for batch in self.batches[split]]
            names = {field: parse(keys.names_file, _text_lines) for field, keys in self.labels.items()}
        else:
            parts = [parse(batch, self._pickled_rows) for batch in self.batches[split]]
            names = parse(self.pickled_names_file, self._pickled_names)
        rows = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
        return contents_in_tfds_order(split, rows, names, origin)

    def _file_names(self, split: str) -> tuple[list[str], list[str]]:
        """Returns the files that a split needs in the binary version, and in the Python version."""
        binary_files = [f"{batch}.bin" for batch in self.batches[split]]
        binary_files += [keys.names_file for keys in self.labels.values()]
        return binary_files, [*self.batches[split], self.pickled_names_file]

    def _binary_rows(self, data: bytes) -> Rows:
        length = len(self.labels) + _IMAGE_BYTES
        if not data or len(data) % length:
            raise ValueError(f"its {len(data):,} bytes are not whole records of {length:,} bytes")
        records = np.frombuffer(data, np.uint8).reshape(-1, length)
        labels = {field: records[:, column] for column, field in enumerate(self.labels)}
        return {"image": _channels_last(records[:, len(self.labels) :]), **labels}

    def _pickled_rows(self, data: bytes) -> Rows:
        batch = _unpickle(data)
        pixels = batch["data"]
        labels = {field: np.asarray(batch[keys.pickle_key], np.int64) for field, keys in self.labels.items()}
        shapes_agree = all(y.ndim == 1 and pixels.shape == (len(y), _IMAGE_BYTES) for y in labels.values())
        if pixels.dtype != np.uint8 or not shapes_agree:
            raise ValueError(f"it does not hold {_IMAGE_BYTES:,} bytes and a label for each image")
        return {"image": _channels_last(pixels), **labels}

    def _pickled_names(self, data: bytes) -> dict[str, list[str]]:
        meta = _unpickle(data)
        return {field: list(map(_as_str, meta[keys.pickle_names_key])) for field, keys in self.labels.items()}


def _channels_last(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def _text_lines(data: bytes) -> list[str]:
    return [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]


def _as_str(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_archive(path: Path, names: set[str]) -> dict[str, bytes]:
    """Reads the named members into memory. Nothing is extracted, so the archive's paths cannot do harm."""
    data = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    data[name] = file.read()
            while archive.fileobj and archive.fileobj.read(1 << 20):  # gzip checks its CRC at the end.
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise DataError(f"{path} is not a whole tar archive: {reason}. {_ADVICE}") from None
    return data


def _unpickle(data: bytes) -> dict[str, Any]:
    """Unpickles a dict of NumPy arrays, without running other code or allocating the sizes that it claims."""
    # The unpickler trusts lengths and memo indices, so the opcodes are walked first to check them.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError(f"it claims a size of {argument:,}")
    loaded = _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()
    return {_as_str(key): value for key, value in loaded.items()}


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that may call only the functions that rebuild a NumPy array."""

    def find_class(self, module: str, name: str) -> Any:
        wanted = module.replace("numpy.core.", "numpy._core."), name
        if wanted in {("numpy", "ndarray"), ("numpy._core.multiarray", "_reconstruct")}:
            return _empty_array
        if wanted in {("numpy", "dtype"), ("numpy._core.numeric", "_frombuffer")}:
            return super().find_class(*wanted)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")


def _empty_array(*_: object) -> np.ndarray:
    """Replaces NumPy's constructor, which allocates any size. The pickled state then sets shape and data."""
    return np.empty(0, np.int8)


CIFAR10 = Cifar(
    "cifar10",
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    "batches.meta",
    {"label": LabelKeys("batches.meta.txt", "labels", "label_names")},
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
        "coarse_label": LabelKeys("coarse_label_names.txt", "coarse_labels", "coarse_label_names"),
        "label": LabelKeys("fine_label_names.txt", "fine_labels", "fine_label_names"),
    },
)
