"""Finds a prepared TFDS folder and reads its metadata, without importing TensorFlow."""

import fnmatch
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.io import buckets
from input_pipeline.io.files import likely_folders, matching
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

    Its `stamp` is a hash of dataset_info.json alone. TFDS never rewrites a version, so the shards need not be
    checked, and may be deleted once they are in a store.
    """

    folder: Path
    name: str
    splits: list[str]
    stamp: str

    @classmethod
    def at(cls, folder: Path) -> "Prepared":
        """Reads a folder's dataset_info.json. Raises a DataError if that is damaged."""
        data = (folder / INFO).read_bytes()
        try:
            info = json.loads(data)
            splits = [split["name"] for split in info["splits"]]
            return cls(folder, info["name"], splits, hashlib.sha256(data).hexdigest())
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"{buckets.shown(folder / INFO)} is damaged ({error!r}). Prepare the data set again."
            ) from None


def find_prepared(name: Name, data_dir: Path) -> Prepared | None:
    """Returns the highest prepared version that fits the name, of the default config unless one is named."""
    for parent in likely_folders(data_dir, ["tfds", "lra"]):
        root = parent / name.dataset
        config = name.config or _default_config(root)
        versions = [
            file.parent
            for file in matching(root / config, f"*/{INFO}")
            if _VERSION.fullmatch(file.parent.name) and fnmatch.fnmatch(file.parent.name, name.version or "*")
        ]
        if versions:
            return Prepared.at(max(versions, key=lambda folder: list(map(int, folder.name.split(".")))))
    return None


def _default_config(root: Path) -> str:
    try:
        return str(json.loads((root / ".config/metadata.json").read_bytes())["default_config_name"])
    except (OSError, ValueError, LookupError, TypeError):  # A copied folder often lacks that file.
        configs = {file.parents[1].name for file in matching(root, f"*/*/{INFO}")}
        return configs.pop() if len(configs) == 1 else ""


def fetch_metadata(folder: Path, *, depth: int = 3) -> None:
    """Copies everything but the shards to `folder`, if it is the local stand-in for one in a bucket."""
    files = buckets.listed(folder, lambda name: name.endswith((".json", ".txt")), depth=depth)
    for file in sorted(files, key=lambda file: file.name == INFO):  # INFO goes last: it marks a whole folder.
        buckets.fetch_file(file)


def tfds_order(split: str, keys: Iterable[object]) -> np.ndarray:
    """Returns the indices that sort `keys` as TFDS does, by the MD5 of the split's name and the key."""
    digests = [hashlib.md5(f"{split}{key}".encode(), usedforsecurity=False).digest() for key in keys]
    return np.argsort(np.array(digests, "S16"), kind="stable")
