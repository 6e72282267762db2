"""Writing any source out as a store that stands alone."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import StrPath
from input_pipeline.base.parallel import ranges
from input_pipeline.photos.decode import DECODED, FORM, NOT_FAST, PATH
from input_pipeline.sources.source import Rows, Source
from input_pipeline.stores import store

_ROWS_PER_CHUNK = 128


def save_source(source: Source, path: StrPath) -> None:
    folder, info = buckets.local_path(path), source.info
    if folder.exists() and not (folder.is_dir() and all(map(_belongs_to_a_store, folder.iterdir()))):
        raise ValueError(f"{path} holds something other than a store. Choose a new or an empty folder.")
    for name, field in info.fields.items():
        if field.dtype.kind in "OV" or (field.dtype.kind in "SU" and field.shape):
            raise ValueError(
                f"A store holds numbers and single strings, but {name!r} is {field}. Convert it."
            )

    def read(rows: range) -> Rows:
        chunk = source._read(np.asarray(rows), [*info.fields, *[FORM, PATH] * info.encoded])
        return _encoded(chunk) if info.encoded else chunk

    contents = store.Contents(
        map(read, ranges(len(source), _ROWS_PER_CHUNK)),
        info.label_names,
        info.origin,
        info.generated,
        num_classes=info.num_classes,
        digest=source.digest,
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        store.write_store(folder, info.name, store.Input("saved", lambda: contents))
    except OSError as error:
        raise DataError(f"Could not save to {path}: {error}. Free some space, or choose another.") from error
    for file in (*folder.glob("*.bin"), folder / store.MANIFEST):  # last, as it marks a whole store
        buckets.publish_file(file)


def _belongs_to_a_store(file: Path) -> bool:
    return store.is_manifest(file) or file.name == ".lock" or file.match("[0-9]*-" + "[0-9a-f]" * 16 + ".bin")


def _encoded(chunk: Rows) -> Rows:
    """Photos that an object gave as pixels are kept without loss, as PNG."""
    for row in np.flatnonzero(chunk[FORM][:, 3] == DECODED):
        file = io.BytesIO()
        Image.fromarray(chunk["image"][row]).save(file, "PNG", compress_level=1)
        chunk["image"][row], chunk[FORM][row, 3] = file.getvalue(), NOT_FAST
    return chunk
