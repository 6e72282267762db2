"""Finds a prepared TFDS folder and reads its metadata, without importing TensorFlow."""

import fnmatch
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.io import paths
from input_pipeline.io.files import likely_folders, matching
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import DataError

INFO = "dataset_info.json"

_NAME = re.compile(r"([a-z][a-z0-9_]*)(?:/([\w.+-]+))?(?::((?:\d+|\*)\.(?:\d+|\*)\.(?:\d+|\*)))?", re.ASCII)
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class Name(NamedTuple):
    """The name of a TFDS data set, which is written NAME[/CONFIG][:VERSION]."""

    dataset: str
    config: str | None = None
    version: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        """Returns the name's parts, or None if the text is not written as a TFDS name."""
        match = _NAME.fullmatch(text)
        return cls(*match.groups()) if match and match[2] not in (".", "..") else None

    def __str__(self) -> str:
        name = f"{self.dataset}/{self.config}" if self.config else self.dataset
        return f"{name}:{self.version}" if self.version else name


class Prepared(NamedTuple):
    """A folder that TFDS has prepared.

    Attributes:
        origin: The folder, on a disk or in a bucket.
        name: The data set's name.
        splits: The names of its splits.
        stamp: A hash of dataset_info.json alone. TFDS never rewrites a version, so the shards need not be
            checked, and may be deleted once they are in a store.
    """

    origin: AnyPath
    name: str
    splits: list[str]
    stamp: str

    @property
    def folder(self) -> Path:
        """The local folder that has the metadata. For a bucket, `fetch_metadata` puts it there."""
        return paths.local_folder(self.origin)

    @property
    def has_boxes(self) -> bool:
        """Whether its features may hold a list of boxes."""
        features = paths.read_file(self.folder / "features.json") or b""
        return b"BBoxFeature" in features and b"Sequence" in features

    @classmethod
    def at(cls, origin: AnyPath) -> "Prepared":
        """Reads a folder's dataset_info.json. Raises a DataError if that is damaged."""
        data = (paths.local_folder(origin) / INFO).read_bytes()
        try:
            info = json.loads(data)
            splits = [split["name"] for split in info["splits"]]
            return cls(origin, info["name"], splits, hashlib.sha256(data).hexdigest())
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(f"{origin / INFO} is damaged ({error!r}). Prepare the data set again.") from None


def find_prepared(name: Name, data_dir: AnyPath) -> Prepared | None:
    """Returns the highest prepared version that fits the name, of the default config unless one is named."""
    local = paths.local_folder(data_dir)
    for parent in likely_folders(local, ["tfds", "lra"]):
        root = parent / name.dataset
        config = name.config or _default_config(root)
        versions = [
            file.parent
            for file in matching(root / config, f"*/{INFO}")
            if _VERSION.fullmatch(file.parent.name) and fnmatch.fnmatch(file.parent.name, name.version or "*")
        ]
        if versions:
            highest = max(versions, key=lambda folder: list(map(int, folder.name.split("."))))
            return Prepared.at(data_dir.joinpath(*highest.relative_to(local).parts))
    return None


def _default_config(root: Path) -> str:
    try:
        return str(json.loads((root / ".config/metadata.json").read_bytes())["default_config_name"])
    except (OSError, ValueError, LookupError, TypeError):  # A copied folder often lacks that file.
        configs = {file.parents[1].name for file in matching(root, f"*/*/{INFO}")}
        return configs.pop() if len(configs) == 1 else ""


def fetch_metadata(folder: AnyPath, *, depth: int = 3) -> None:
    """Copies everything but the shards of a folder in a bucket to this host, to `depth` levels."""
    if isinstance(folder, Path) or not depth:
        return
    children = paths.children(folder)
    for name in sorted(children, key=lambda name: name == INFO):  # INFO goes last: it marks a whole folder.
        if children[name]:
            fetch_metadata(folder / name, depth=depth - 1)
        elif name.endswith((".json", ".txt")):
            paths.download_file(folder / name, paths.local_folder(folder) / name)


def tfds_order(split: str, keys: Iterable[object]) -> np.ndarray:
    """Returns the indices that sort `keys` as TFDS does, by the MD5 of the split's name and the key."""
    digests = [hashlib.md5(f"{split}{key}".encode(), usedforsecurity=False).digest() for key in keys]
    return np.argsort(np.array(digests, "S16"), kind="stable")
