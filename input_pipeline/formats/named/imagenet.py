"""ImageNet 2012, from the two official tar files or from unpacked folders."""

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

# The class that one of ImageNet's photos has, by its name.


_TRAIN = re.compile(r"(n\d{8})_.*")
_VALIDATION = re.compile(r"(ILSVRC2012_val_(\d{8}))(?:_n\d{8})?(\..*)")
_FROM_THE_HUB = re.compile(r"(?:ILSVRC2012_val|n\d{8})_\d+_(n\d{8})\..*")  # Hugging Face appends the class


def wnid_of(name: str, split: str) -> str | None:
    if split == "train":
        return match[1] if (match := _TRAIN.fullmatch(name)) else None
    if not (match := _VALIDATION.fullmatch(name)):
        return None
    return appended_wnid(name) or _answers().get(match[2])


def appended_wnid(name: str) -> str | None:
    return match[1] if (match := _FROM_THE_HUB.fullmatch(name)) else None


def classes_of(names: Iterable[str], known: Collection[str | None]) -> list[str | None]:
    """Returns the classes of photos that lie in no class folder, if their names tell. `known` are train's."""
    names = iter(names)
    first = next(names)
    if appended_wnid(first):
        wnids = list(map(appended_wnid, [first, *names]))
        return wnids if all(wnids) else []
    if not is_of(first, "validation") or not any(known):
        return []
    wnids = [wnid_of(name, "validation") for name in (first, *names)]
    return wnids if all(wnids) and not set(wnids).isdisjoint(known) else []


def is_of(name: str, split: str) -> bool:
    return bool((_TRAIN if split == "train" else _VALIDATION).fullmatch(name))


def official_name(name: str) -> str:
    return _VALIDATION.sub(r"\1\3", name)


def all_wnids() -> list[str]:
    return _shipped_with_tfds("labels.txt")


@functools.cache
def _answers() -> dict[str, str]:
    return {f"{line:08}": wnid for line, wnid in enumerate(_shipped_with_tfds("validation_labels.txt"), 1)}


def _shipped_with_tfds(name: str) -> list[str]:
    """Reads one of TFDS's text files without importing it."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if package is None or package.origin is None:
        raise DataError("ImageNet's labels come with TFDS: pip install tensorflow-datasets")
    return (Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split()


# ImageNet 2012, from the two official tar files or from unpacked folders.


_ARCHIVES = {"train": "ILSVRC2012_img_train.tar", "validation": "ILSVRC2012_img_val.tar"}


class ImageNet(Published):
    name = "imagenet2012"
    splits = tuple(_ARCHIVES)

    def __init__(self, options: PhotoOptions | None = None) -> None:
        self.options: PhotoOptions = options or PhotoOptions()

    def open(self, split: str, request: Request) -> Source:
        # Published figures ignore EXIF orientation.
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
            found = [path for path in children if split_in(path.name) == split and _is_of(path, split)]
            if whole := [path for path in found if is_split(path.name.removeprefix("ILSVRC2012_img_"))]:
                return whole[:1]
            if found := [path for path in found if re.fullmatch(r"[a-z]+_images(_\d+)?", path.name)]:
                return found  # Hugging Face's parts
        return None

    def stamp(self, files: list[Path]) -> str:
        return digest_of(stamps_of(_unpacked(files))) if files[0].is_dir() else super().stamp(files)

    def read(self, split: str, files: list[Path]) -> Contents:
        photos = _unpacked(files) if files[0].is_dir() else _packed(files[0])
        if not photos:
            raise DataError(f"{files[0]} holds no photos. Replace it with the official file.")
        keys = (official_name(Path(photo.path).name) for photo in photos)
        photos, wnids = [photos[row] for row in tfds_order(split, keys)], all_wnids()
        numbers: dict[str | None, int] = {wnid: number for number, wnid in enumerate(wnids)}
        labels = np.array([numbers.get(wnid_of(Path(photo.path).name, split), -1) for photo in photos])
        if labels.min() < 0:
            raise DataError(
                f"{photos[labels.argmin()].path} is not one of ImageNet's {split} photos. Remove it, or load "
                "the folder by its path."
            )
        return file_contents(
            photos, self.options, origin=str(files[0]), labels=labels, label_names={"label": wnids}
        )


def _is_of(folder: Path, split: str) -> bool:
    return is_of(Path(next(filter(listing.is_photo, listing.files_under(folder)), "")).name, split)


def _unpacked(folders: list[Path]) -> list[PhotoFile]:
    return [
        PhotoFile.at(file) for each in folders for file in listing.files_under(each) if listing.is_photo(file)
    ]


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
            elif listing.has_photo_suffix(name):
                yield PhotoFile(name, member.size, archive=str(archive), offset=offset)
        # A file cut off between two members reads as a shorter archive, but lacks the closing block.
        if tar.fileobj and (tar.fileobj.seek(tar.offset), tar.fileobj.read(512))[1] != bytes(512):
            raise tarfile.ReadError("it ends early")

    try:
        with tarfile.open(archive, "r:") as outer:
            return list(photos(outer, str(archive), 0))
    except tarfile.TarError as error:
        raise DataError(f"{archive} is not a whole tar file: {error}. Download it again.") from None
