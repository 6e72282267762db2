"""Any TFDS image data set loads by its name, or by the path of a folder that TFDS has prepared.

A name is written `NAME[/CONFIG][:VERSION]`, as in `"oxford_flowers102"` or `"imagenette/160px:1.0.0"`. A
prepared copy in `data_dir` is used if there is one. Otherwise, TFDS downloads and prepares the data set.
Files that need a manual download go in `data_dir/downloads/manual`. Loading a prepared folder does not need
the data set's builder class.

The first load copies the split into a store, in TFDS's order with the shards end to end. That needs
TensorFlow, which `pip install '.[tf]'` installs. Later loads do not import TensorFlow, and do not need the
shards. From a `gs://` path, the shards are fetched one at a time and are not kept, and later loads do not
contact the bucket.

**Fields.**

- `"image"` and `"label"` are the features with those names, or else the supervised pair. The image must be
  uint8.
- Other features are kept if they have a fixed shape. Nested ones get names such as `"attributes/Smiling"`.
  `id` and `mask` become `source_id` and `source_mask`.
- A sequence of objects with a `BBoxFeature` gives the boxes. Other sequences are left out.

**Images.** Images of varying sizes, and colour images with more pixels than 128 x 128, are stored encoded.
Others are stored decoded. EXIF tags are ignored by default, as in TFDS. If a JPEG is cut off, the missing
part is gray.
"""

from pathlib import Path

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.download import spare_folder
from input_pipeline.formats.named.catalogue import KNOWN, NAMES
from input_pipeline.formats.named.published import tfds_input
from input_pipeline.formats.parquet import is_saved_to_disk
from input_pipeline.formats.tfds_files import INFO, Name, Prepared, fetch_metadata, find_prepared
from input_pipeline.io.packages import MissingPackageError
from input_pipeline.io.paths import AnyPath, local_folder, size_of
from input_pipeline.schema import unknown_name
from input_pipeline.sources.source import Source


def recognise(request: Request) -> Dataset | None:
    """Recognises a folder that TFDS has prepared, on a disk or in a bucket."""
    origin = request.path or request.address
    if origin is None:
        return None
    folder = local_folder(origin)
    if not (folder / INFO).is_file() and request.address and size_of(origin / INFO):
        fetch_metadata(origin, depth=1)
    if is_saved_to_disk(folder):  # Hugging Face writes a dataset_info.json too.
        return None
    return TfdsFolder(Prepared.at(origin)) if (folder / INFO).is_file() else None


def recognise_name(request: Request) -> Dataset | None:
    """Recognises a TFDS name. If the data set is not in `data_dir`, TFDS downloads and prepares it."""
    name = None if request.path or request.address else Name.parse(request.name)
    return TfdsFolder(_find_or_download(name, request.data_dir)) if name else None


class TfdsFolder(Dataset):
    """A data set that TFDS has prepared."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self.splits = prepared, prepared.splits

    def open(self, split: str, request: Request) -> Source:
        name = self._prepared.name
        identity = [str(self._prepared.folder), request.options.identity]
        shape = KNOWN[name].shape if name in KNOWN else None
        with_boxes = request.box_format != "" and self._prepared.has_boxes
        identity += ["boxes"] if with_boxes else []
        found = tfds_input(
            self._prepared, split, request.options, shape, only_labels=False, with_boxes=with_boxes
        )
        return request.prepare(name, split, identity, fetch=lambda: found, check=request.check_input)


def _find_or_download(name: Name, data_dir: AnyPath) -> Prepared:
    if found := find_prepared(name, data_dir) or find_prepared(name, spare_folder("tfds")):
        return found
    fetch_metadata(data_dir / name.dataset)
    if found := find_prepared(name, data_dir):
        return found
    try:
        from input_pipeline.formats.tfds_records import download_and_prepare
    except MissingPackageError as error:  # The name may only be mistyped.
        unknown = unknown_name("data set or folder", str(name), NAMES)
        raise MissingPackageError(
            f"{unknown} If it is a folder, give its path from {Path.cwd()}. If it is a TFDS data set: {error}"
        ) from error
    return Prepared.at(download_and_prepare(name, data_dir, NAMES))
