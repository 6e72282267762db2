"""Reads MNIST and Fashion-MNIST, which share the IDX format and even their file names."""

import dataclasses
import gzip
import math
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.formats.download import Remote
from input_pipeline.formats.named.published import Published, contents_in_tfds_order
from input_pipeline.io.files import likely_folders
from input_pipeline.schema import DataError
from input_pipeline.store.shards import Contents

_SPLIT_PREFIXES = {"train": "train", "test": "t10k"}
_BYTES_PER_READ = 1 << 22
_DATASET_BY_FOLDER_NAME = {
    "mnist": "mnist",
    **dict.fromkeys(["fashionmnist", "fmnist", "fashion"], "fashion_mnist"),
    **dict.fromkeys(["kmnist", "emnist", "qmnist"], "another data set"),
}
# The range of the fraction of pixels that are exactly zero. MNIST has 81%, and Fashion-MNIST 50%.
_ZERO_FRACTIONS = {"mnist": (0.7, 0.95), "fashion_mnist": (0.3, 0.7)}
_IMAGES_SAMPLED = 256


@dataclasses.dataclass
class IdxDataset(Published):
    """A data set whose splits are each an IDX file of images and an IDX file of labels.

    Attributes:
        name: The name that `load` takes.
        class_names: The names of the classes, in label order.
        url: The address of the folder that its files are downloaded from.
        checksums: The SHA-256 of each file, by its name.
    """

    name: str
    class_names: Sequence[str]
    url: str
    checksums: Mapping[str, str]

    def remotes(self, split: str, folder: Path) -> list[Remote]:
        return [Remote(self.url + file, sha256) for file, sha256 in self.checksums.items()]

    def find(self, split: str, folder: Path) -> list[Path] | None:
        """Returns the split's two files. Their folder's name, or else their pixels, tell data sets apart."""
        unidentified = []
        for candidate in likely_folders(folder, ["mnist", "fashion", "ubyte"]):
            images = _find_file(candidate, f"{_SPLIT_PREFIXES[split]}-images", rank=3)
            labels = _find_file(candidate, f"{_SPLIT_PREFIXES[split]}-labels", rank=1)
            if images and labels:
                dataset = _identify_by_folder(candidate)
                if dataset == self.name:
                    return [images, labels]
                if dataset is None:
                    unidentified.append([images, labels])
        matching = (files for files in unidentified if _identify_by_pixels(files[0]) in (self.name, None))
        return next(matching, None)

    def read(self, split: str, files: list[Path]) -> Contents:
        images, labels = read_idx(files[0], rank=3), read_idx(files[1], rank=1)
        if len(images) != len(labels):
            raise DataError(
                f"{files[0]} has {len(images):,} images but {files[1]} has {len(labels):,} labels. "
                "Replace them with a matching pair."
            )
        rows = {"image": images[..., None], "label": labels}
        return contents_in_tfds_order(split, rows, {"label": self.class_names}, files[1])


def read_idx(path: Path, rank: int, *, limit: int | None = None) -> np.ndarray:
    """Reads an IDX file as a uint8 array.

    Args:
        path: The file, which may be gzipped.
        rank: How many axes the array must have.
        limit: The most rows to read. By default, all are read.

    Raises:
        DataError: If the file is damaged, or holds another type or rank of array.
    """
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * rank + 4))
            if magic != 0x800 + rank or 0 in shape:
                raise ValueError(f"its header does not describe an array of bytes with {rank} axes")
            shape[0] = min(shape[0], limit or shape[0])
            size = math.prod(shape)
            # The data is read in pieces, so that a false size in the header cannot exhaust memory.
            data = bytearray()
            while piece := file.read(min(_BYTES_PER_READ, size - len(data))):
                data += piece
            if len(data) < size or (limit is None and file.read(1)):
                raise ValueError(f"its length does not match the shape {tuple(shape)} in its header")
    except (ValueError, EOFError, struct.error, zlib.error, OSError) as error:
        raise DataError(f"{path} is not a whole IDX file: {error}. Replace it, or delete it.") from None
    return np.frombuffer(data, np.uint8).reshape(shape)


def _find_file(folder: Path, stem: str, rank: int) -> Path | None:
    """Returns a file such as train-images-idx3-ubyte.gz, under any of the names that its copies have."""
    names = [f"{stem}{separator}idx{rank}-ubyte{suffix}" for suffix in ("", ".gz") for separator in "-."]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _identify_by_folder(folder: Path) -> str | None:
    name = folder.parent.name if folder.name.lower() == "raw" else folder.name
    return _DATASET_BY_FOLDER_NAME.get(re.sub(r"[^a-z]|dataset|data", "", name.lower()))


def _identify_by_pixels(images: Path) -> str | None:
    zeros = np.mean(read_idx(images, rank=3, limit=_IMAGES_SAMPLED) == 0)
    return next((name for name, (low, high) in _ZERO_FRACTIONS.items() if low <= zeros < high), None)


MNIST = IdxDataset(
    "mnist",
    list("0123456789"),
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)
FASHION_MNIST = IdxDataset(
    "fashion_mnist",
    [
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ],
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
)
