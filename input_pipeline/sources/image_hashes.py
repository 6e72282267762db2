"""Adds a hash of each image to a source, so that a contrastive loss can tell that two rows show one image."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import xxhash

from input_pipeline.hashing import digest_of
from input_pipeline.images.photo import PHOTO
from input_pipeline.schema import Rows, TensorField
from input_pipeline.sources.source import Selection, Source

IMAGE_HASH = "image_hash"


class WithImageHashes(Selection):
    """Another source's examples, with the field "image_hash": 64 bits, as two uint32.

    It hashes a photo's stored bytes, or an array's pixels, as each batch is read. So no pass over the data
    is needed, and the hashes are the same whether a store is on a disk or is streamed.
    """

    def __init__(self, parent: Source) -> None:
        super().__init__(parent, range(len(parent)))
        fields = {**parent.info.fields, IMAGE_HASH: TensorField((2,), np.dtype(np.uint32))}
        self.info = dataclasses.replace(parent.info, fields=fields)
        self.part_sizes = parent.part_sizes

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        rows = self.parent.read(ids, _stored(fields), leave)
        if IMAGE_HASH in fields:
            images = rows["image"]
            if not isinstance(images, np.ndarray):  # The parent has left them where they lie.
                images = self.parent.read(ids, ["image"])["image"]
            contents = images["data"] if images.dtype == PHOTO else np.ascontiguousarray(images)
            digests = b"".join(map(xxhash.xxh3_64_digest, contents))
            rows[IMAGE_HASH] = np.frombuffer(digests, "<u4").reshape(-1, 2).astype(np.uint32)
        return {name: rows[name] for name in fields}

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return self.parent.fetch_ahead(ids, _stored(fields))

    def bounds(self, name: str) -> tuple[int, int] | None:
        return None if name == IMAGE_HASH else self.parent.bounds(name)

    def _select(self, indices: range | np.ndarray) -> Source:
        return Source._select(self, indices)  # noqa: SLF001  # A selection of the parent would lose the field.

    def _digest(self) -> str:
        return digest_of(self.parent.digest, IMAGE_HASH)


def _stored(fields: Sequence[str]) -> list[str]:
    """Returns the parent's fields that must be read to give these."""
    return list(dict.fromkeys("image" if name == IMAGE_HASH else name for name in fields))
