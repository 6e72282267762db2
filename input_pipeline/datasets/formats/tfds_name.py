"""Any image data set of TFDS's, by its name."""

from pathlib import Path

from input_pipeline.base.errors import unknown_name
from input_pipeline.base.packages import MissingPackageError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.download import spare_folder
from input_pipeline.datasets.formats.tfds_folder import TfdsFolder
from input_pipeline.datasets.named.catalogue import NAMES
from input_pipeline.datasets.tfds.prepared import Name, Prepared, fetch_metadata, find_prepared


def recognise(request: Request) -> Dataset | None:
    name = None if request.path else Name.parse(request.name)
    return TfdsFolder(_find_or_download(name, request.data_dir)) if name else None


def _find_or_download(name: Name, data_dir: Path) -> Prepared:
    if found := find_prepared(name, data_dir) or find_prepared(name, spare_folder("tfds")):
        return found
    fetch_metadata(data_dir / name.dataset)
    if found := find_prepared(name, data_dir):
        return found
    try:
        from input_pipeline.datasets.tfds.builders import download_and_prepare
    except MissingPackageError as error:  # it may only be mistyped
        unknown = unknown_name("data set or folder", str(name), NAMES)
        raise MissingPackageError(
            f"{unknown} If it is a folder, give its path from {Path.cwd()}. If it is a TFDS data set: {error}"
        ) from error
    return Prepared.at(download_and_prepare(name, data_dir, NAMES))
