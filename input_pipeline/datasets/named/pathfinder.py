"""The Long Range Arena's Pathfinder files, in the benchmark's order. Each level is a split."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import likely_folders
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.parallel import ranges
from input_pipeline.datasets.download import Remote
from input_pipeline.datasets.named.published import Published
from input_pipeline.datasets.pathfinder.files import ArchiveFiles, FolderFiles
from input_pipeline.datasets.pathfinder.metadata import Entry, parse_metadata
from input_pipeline.datasets.pathfinder.task import CLASS_NAMES, LEVELS, LOOKS
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.tfds.order import tfds_order
from input_pipeline.stores.contents import Chunk, Contents, Piece

_PIXELS_PER_CHUNK = 1 << 20
_FAULTS_SHOWN = 10


class Release(Published):
    splits: Sequence[str] = tuple(LEVELS)

    def __init__(self, side: int) -> None:
        self.name, self._side, self.shape = f"pathfinder{side}", side, (side, side, 1)
        self._folder = self.name

    def level_of(self, split: str) -> str:
        return split

    def arranged(self, split: str, entries: Sequence[Entry]) -> list[Entry]:
        """The split's, of all that the level's metadata lists."""
        return [entries[index] for index in tfds_order(split, (entry.key for entry in entries))]

    def remotes(self, split: str, folder: Path) -> list[Remote]:
        level = self.level_of(split)
        raise DataError(
            f"{self._folder}'s {level} level is not in {folder}, and must be fetched by hand. Put the Long "
            "Range Arena's lra_release.gz there, packed or unpacked (see "
            "https://github.com/google-research/long-range-arena). Or generate similar data: "
            f"ip.pathfinder({self._side}, level={level!r}), or --config.dataset=generated_{self._folder}."
        )

    def find(self, split: str, folder: Path) -> list[Path] | None:
        if folder.is_file():
            return [folder]
        candidates = [each for each in likely_folders(folder, ["lra", "pathfinder"]) if each.is_dir()]
        for candidate in candidates:
            level = candidate / LEVELS[self.level_of(split)].folder
            if candidate.name == self._folder and (level / "metadata").is_dir():
                return [level]
        # An archive named for another side cannot hold this one.
        pattern = rf"(lra_release|pathfinder({self._side})?(?!\d)).*\.(gz|tgz|tar)"
        files = (file for candidate in candidates for file in sorted(candidate.glob("[lp]*")))
        return next(([file] for file in files if re.fullmatch(pattern, file.name) and file.is_file()), None)

    def stamp(self, files: list[Path]) -> str:
        return digest_of(FolderFiles(files[0]).stats) if files[0].is_dir() else super().stamp(files)

    def read(self, split: str, files: list[Path]) -> Contents:
        inner = f"{self._folder}/{LEVELS[self.level_of(split)].folder}"
        level = FolderFiles(files[0]) if files[0].is_dir() else ArchiveFiles(files[0], inner)
        try:
            entries = self.arranged(split, _entries(level))
        except DataError:
            level.close()
            raise
        empty = {
            row: f"{entry.image}: the file is empty"
            for row, entry in enumerate(entries)
            if level.sizes[entry.image] == 0
        }
        pieces, names = self._pieces(level, entries), {"label": CLASS_NAMES}
        return Contents(pieces, len(entries), names, level.origin, "Decoding", _refuse_unread, skipped=empty)

    def _pieces(self, level: FolderFiles | ArchiveFiles, entries: Sequence[Entry]) -> Iterator[Piece]:
        with contextlib.closing(level):
            for rows in ranges(len(entries), _PIXELS_PER_CHUNK // self._side**2):
                own = entries[rows.start : rows.stop]
                yield functools.partial(_decoded, self._side, own, [level.file(each.image) for each in own])


def _decoded(side: int, entries: Sequence[Entry], files: Sequence[PhotoFile]) -> Chunk:
    images, faults = np.zeros((len(files), side, side, 1), np.uint8), {}
    for row, (entry, file) in enumerate(zip(entries, files, strict=True)):
        try:
            if data := file.read():
                images[row, ..., 0] = _pixels(data, side)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            faults[row] = f"{entry.where}: {entry.image}: {reason}"
    return Chunk({"image": images, "label": np.array([entry.label for entry in entries], np.int32)}, faults)


def _pixels(data: bytes, side: int) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    if image.size != (side, side):
        raise ValueError(f"it is {image.width} x {image.height}, not {side} x {side}")
    return np.asarray(image.convert("L"))


def _entries(level: FolderFiles | ArchiveFiles) -> list[Entry]:
    names = sorted(name for name in level.sizes if re.fullmatch(r"metadata/[^/]+\.npy", name))
    entries = [
        entry for name in names for entry in parse_metadata(level.file(name).read(), f"{level.origin}/{name}")
    ]
    if not entries:
        raise DataError(f"{level.origin} has no metadata/N.npy that lists an image. Use the whole release.")
    _refuse(
        [f"{entry.where}: {entry.image}" for entry in entries if entry.image not in level.sizes],
        "are missing",
    )
    return entries


def _refuse_unread(faults: Mapping[int, str]) -> None:
    _refuse(sorted(faults.values()), "cannot be read")


def _refuse(faults: Sequence[str], problem: str) -> None:
    if faults:
        listed = "\n  ".join([*faults[:_FAULTS_SHOWN], "..."] if len(faults) > _FAULTS_SHOWN else faults)
        raise DataError(
            f"{len(faults):,} listed images {problem}. Restore them, or remove their lines:\n  {listed}"
        )


RELEASES = [Release(side) for side in LOOKS]
