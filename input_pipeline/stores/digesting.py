"""A store's digest, from its shards. It is that of version 1's files, so it does not depend on the cut."""

import collections
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from input_pipeline.base.hashing import digest_of
from input_pipeline.stores.columns import PATH
from input_pipeline.stores.manifest import END, is_blob

_BYTES_PER_READ = 1 << 20


class Digester:
    """Give it each shard in turn. `scratch` is an empty file for the ends of blobs, which go last."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._hashers = scratch, collections.defaultdict[str, Any](hashlib.sha256)
        self._totals, self._ends = collections.Counter[str](), list[tuple[str, int, int]]()

    def add(self, file: Path, shard: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
        sections = iter(shard["sections"])
        with file.open("rb") as handle:
            for name, field in fields.items():
                offset, length, _ = next(sections)
                self._hash(name, handle, offset, length)
                if is_blob(field):
                    start, size, _ = next(sections)
                    handle.seek(start)
                    self._ends.append((name, self._scratch.tell(), size))
                    self._scratch.write(
                        (np.frombuffer(handle.read(size), END) + self._totals[name]).tobytes()
                    )
                self._totals[name] += length

    def _hash(self, name: str, file: IO[bytes], offset: int, length: int) -> None:
        file.seek(offset)
        for done in range(0, length, _BYTES_PER_READ):
            self._hashers[name].update(file.read(min(length - done, _BYTES_PER_READ)))

    def finish(self, fields: Mapping[str, Any]) -> str:
        """A photo's path is not its content: a folder that has moved keeps its digest."""
        for name, offset, length in self._ends:
            self._hash(name, self._scratch, offset, length)
        kept = {name: field for name, field in fields.items() if not name.endswith(PATH)}
        return digest_of({k: (v["shape"], v["dtype"], self._hashers[k].hexdigest()) for k, v in kept.items()})
