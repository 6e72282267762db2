"""Reads ImageNet 2012, from the two official tar files or from unpacked folders.

A class is named by its WordNet id, or wnid, such as "n01440764". A training image's name begins with its
wnid. A validation image's name has only a number, which is looked up in a file that ships with TFDS.
"""

import functools
import importlib.util
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from input_pipeline.formats import listing
from input_pipeline.formats.dataset import Request
from input_pipeline.formats.download import Remote
from input_pipeline.formats.image_contents import file_contents
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, stamps_of
from input_pipeline.formats.named.published import Published
from input_pipeline.formats.split_names import is_split, split_in
from input_pipeline.formats.tfds_files import tfds_order
from input_pipeline.hashing import digest_of
from input_pipeline.io.files import likely_folders
from input_pipeline.schema import DataError
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Contents

_ARCHIVES = {"train": "ILSVRC2012_img_train.tar", "validation": "ILSVRC2012_img_val.tar"}
_TRAIN_NAME = re.compile(r"(n\d{8})_.*")
_VALIDATION_NAME = re.compile(r"(ILSVRC2012_val_(\d{8}))(?:_n\d{8})?(\..*)")
# Hugging Face's copy appends the wnid to each name, and divides a split among several folders.
_HUB_NAME = re.compile(r"(?:ILSVRC2012_val|n\d{8})_\d+_(n\d{8})\..*")
_HUB_FOLDER = re.compile(r"[a-z]+_images(_\d+)?")


class ImageNet(Published):
    """The train and validation splits of ILSVRC 2012. The user must download them."""

    name = "imagenet2012"
    splits = tuple(_ARCHIVES)

    def __init__(self, options: PhotoOptions | None = None) -> None:
        self.options: PhotoOptions = options or PhotoOptions()

    def open(self, split: str, request: Request) -> Source:
        # Published results ignore EXIF orientation, so it is applied only on request.
        options = request.options._replace(use_exif=bool(request.options.use_exif), keeps_gray_fill=True)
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
            children = listing.subfolders(candidate).values() if candidate.is_dir() else ()
            found = [path for path in children if split_in(path.name) == split and _holds_split(path, split)]
            if whole := [path for path in found if is_split(path.name.removeprefix("ILSVRC2012_img_"))]:
                return whole[:1]
            if parts := [path for path in found if _HUB_FOLDER.fullmatch(path.name)]:
                return parts
        return None

    def stamp(self, files: list[Path]) -> str:
        return digest_of(stamps_of(_images_in_folders(files))) if files[0].is_dir() else super().stamp(files)

    def read(self, split: str, files: list[Path]) -> Contents:
        images = _images_in_folders(files) if files[0].is_dir() else _images_in_archive(files[0])
        if not images:
            raise DataError(f"{files[0]} holds no images. Replace it with the official file.")
        official_names = (_VALIDATION_NAME.sub(r"\1\3", Path(image.path).name) for image in images)
        images = [images[row] for row in tfds_order(split, official_names)]
        wnids = _read_tfds_file("labels.txt")
        numbers: dict[str | None, int] = {wnid: number for number, wnid in enumerate(wnids)}
        labels = np.array([numbers.get(_wnid_of(Path(image.path).name, split), -1) for image in images])
        if labels.min() < 0:
            raise DataError(
                f"{images[labels.argmin()].path} is not one of ImageNet's {split} images. Remove it, or load "
                "the folder by its path."
            )
        return file_contents(
            images, self.options, origin=str(files[0]), labels=labels, label_names={"label": wnids}
        )


def wnids_from_names(names: Iterable[str], train_classes: Collection[str | None]) -> list[str | None]:
    """Returns the classes of images that lie in no class folder, if their names are ImageNet's.

    Args:
        names: The images' file names. There must be at least one.
        train_classes: The classes of the train split. Validation images are labelled only if they share one.

    Returns:
        Each image's wnid, or an empty list if the names do not give them all.
    """
    names = iter(names)
    first = next(names)
    if _appended_wnid(first):
        wnids = [_appended_wnid(name) for name in (first, *names)]
        return wnids if all(wnids) else []
    if not _VALIDATION_NAME.fullmatch(first) or not any(train_classes):
        return []
    wnids = [_wnid_of(name, "validation") for name in (first, *names)]
    return wnids if all(wnids) and not set(wnids).isdisjoint(train_classes) else []


def _wnid_of(name: str, split: str) -> str | None:
    """Returns the class of the image with this file name, or None if the split has no such name."""
    if split == "train":
        match = _TRAIN_NAME.fullmatch(name)
        return match[1] if match else None
    if match := _VALIDATION_NAME.fullmatch(name):
        return _appended_wnid(name) or _validation_wnids().get(match[2])
    return None


def _appended_wnid(name: str) -> str | None:
    match = _HUB_NAME.fullmatch(name)
    return match[1] if match else None


@functools.cache
def _validation_wnids() -> dict[str, str]:
    """Returns the class of each validation image, by the eight digits in its name."""
    return {f"{line:08}": wnid for line, wnid in enumerate(_read_tfds_file("validation_labels.txt"), 1)}


def _read_tfds_file(name: str) -> list[str]:
    """Returns the lines of a text file that ships with TFDS, without importing TFDS."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if package is None or package.origin is None:
        raise DataError("ImageNet's labels come with TFDS: pip install tensorflow-datasets")
    return (Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split()


def _holds_split(folder: Path, split: str) -> bool:
    """Returns whether the first image under a folder is named as the split's images are."""
    first_image = next(filter(listing.is_photo, listing.files_under(folder)), "")
    pattern = _TRAIN_NAME if split == "train" else _VALIDATION_NAME
    return bool(pattern.fullmatch(Path(first_image).name))


def _images_in_folders(folders: list[Path]) -> list[PhotoFile]:
    files = (file for folder in folders for file in listing.files_under(folder))
    return [PhotoFile.at(file) for file in files if listing.is_photo(file)]


def _images_in_archive(archive: Path) -> list[PhotoFile]:
    """Lists the images in a tar file, and in the tar files directly inside it.

    Only the headers are read here. Each image is read later, from its offset in the archive.
    """

    def images(tar: tarfile.TarFile, path: str, start: int) -> Iterator[PhotoFile]:
        for member in tar:
            name, offset = f"{path}/{member.name}", start + member.offset_data
            if not member.isfile() or Path(name).name.startswith("."):
                continue
            if name.endswith(".tar") and start == 0:
                with tarfile.open(fileobj=tar.extractfile(member), mode="r:") as inner:
                    yield from images(inner, name, offset)
            elif listing.has_photo_suffix(name):
                yield PhotoFile(name, member.size, archive=str(archive), offset=offset)
        # A file that is cut off between two members reads as a shorter archive, but lacks the closing block.
        if tar.fileobj:
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it ends early")

    try:
        with tarfile.open(archive, "r:") as outer:
            return list(images(outer, str(archive), 0))
    except tarfile.TarError as error:
        raise DataError(f"{archive} is not a whole tar file: {error}. Download it again.") from None
