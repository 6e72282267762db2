"""ImageNet 2012, from the two official tar files or from unpacked folders."""

import importlib.util
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import likely_folders
from input_pipeline.base.hashing import digest_of
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.download import Remote
from input_pipeline.datasets.named.published import Published
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions, photo_contents, stamps_of
from input_pipeline.datasets.tfds.order import tfds_order
from input_pipeline.sources.source import Source
from input_pipeline.stores.contents import Contents

_ARCHIVES = {"train": "ILSVRC2012_img_train.tar", "validation": "ILSVRC2012_img_val.tar"}
_NAMES = {"train": re.compile(r"(n\d{8})_.*"), "validation": re.compile(r"ILSVRC2012_val_(\d{8})\..*")}


class ImageNet(Published):
    name = "imagenet2012"
    splits = tuple(_ARCHIVES)

    def __init__(self, options: PhotoOptions | None = None) -> None:
        self.options: PhotoOptions = options or PhotoOptions()

    def open(self, split: str, request: Request) -> Source:
        # Published figures ignore EXIF orientation.
        options = request.options._replace(use_exif=bool(request.options.use_exif))
        return Published.open(ImageNet(options), split, request)

    def remotes(self, split: str, folder: Path) -> list[Remote]:
        raise DataError(
            f"imagenet2012's {split} split is not in {folder}, and must be fetched by hand. Register at "
            f"https://image-net.org and put {_ARCHIVES[split]} there, packed or unpacked into {split}/."
        )

    def find(self, split: str, folder: Path) -> list[Path] | None:
        for candidate in likely_folders(folder, ["imagenet", "ilsvrc", "cls-loc"]):
            if (candidate / _ARCHIVES[split]).is_file():
                return [candidate / _ARCHIVES[split]]
            for name, path in tree.subfolders(candidate).items() if candidate.is_dir() else ():
                if tree.standard_split(name.removeprefix("ILSVRC2012_img_")) == split:
                    first = next(filter(tree.is_photo, tree.files_under(path)), "")
                    if _NAMES[split].fullmatch(Path(first).name):
                        return [path]
        return None

    def stamp(self, files: list[Path]) -> str:
        return digest_of(stamps_of(_unpacked(files[0]))) if files[0].is_dir() else super().stamp(files)

    def read(self, split: str, files: list[Path]) -> Contents:
        photos = _unpacked(files[0]) if files[0].is_dir() else _packed(files[0])
        if not photos:
            raise DataError(f"{files[0]} holds no photos. Replace it with the official file.")
        photos = [photos[row] for row in tfds_order(split, (Path(photo.path).name for photo in photos))]
        wnids = _shipped_with_tfds("labels.txt")
        numbers = {wnid: number for number, wnid in enumerate(wnids)}
        if split == "validation":
            answers = _shipped_with_tfds("validation_labels.txt")
            numbers = {f"{line:08}": numbers[wnid] for line, wnid in enumerate(answers, 1)}
        matches = (_NAMES[split].fullmatch(Path(photo.path).name) for photo in photos)
        labels = np.array([numbers.get(match[1], -1) if match else -1 for match in matches])
        if labels.min() < 0:
            raise DataError(
                f"{photos[labels.argmin()].path} is not one of ImageNet's {split} photos. Remove it, or load "
                "the folder by its path."
            )
        return photo_contents(
            photos, self.options, origin=str(files[0]), labels=labels, label_names={"label": wnids}
        )


def _unpacked(folder: Path) -> list[PhotoFile]:
    return [PhotoFile.at(file) for file in tree.files_under(folder) if tree.is_photo(file)]


def _packed(archive: Path) -> list[PhotoFile]:
    """Only headers are read here. Each photo is then read where it lies in the archive."""

    def photos(tar: tarfile.TarFile, path: str, start: int) -> Iterator[PhotoFile]:
        for member in tar:
            name, offset = f"{path}/{member.name}", start + member.offset_data
            if not member.isfile() or Path(name).name.startswith("."):
                continue
            if name.endswith(".tar") and start == 0:
                with tarfile.open(fileobj=tar.extractfile(member), mode="r:") as inner:
                    yield from photos(inner, name, offset)
            elif tree.is_photo(name):
                yield PhotoFile(name, member.size, archive=str(archive), offset=offset)
        # A file cut off between two members reads as a shorter archive, but lacks the closing block.
        if tar.fileobj and (tar.fileobj.seek(tar.offset), tar.fileobj.read(512))[1] != bytes(512):
            raise tarfile.ReadError("it ends early")

    try:
        with tarfile.open(archive, "r:") as outer:
            return list(photos(outer, str(archive), 0))
    except tarfile.TarError as error:
        raise DataError(f"{archive} is not a whole tar file: {error}. Download it again.") from None


def _shipped_with_tfds(name: str) -> list[str]:
    """Reads one of TFDS's text files without importing it."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if package is None or package.origin is None:
        raise DataError("ImageNet's labels come with TFDS: pip install tensorflow-datasets")
    return (Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split()
