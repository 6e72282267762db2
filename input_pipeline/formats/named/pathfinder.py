"""Pathfinder's hard level in the random splits on which S4 and S5 report, without torch."""

import contextlib
import functools
import io
import math
import os
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from input_pipeline.formats.download import Remote
from input_pipeline.formats.image_files import PhotoFile
from input_pipeline.formats.named.pathfinder_generator import CLASS_NAMES, LEVELS, LOOKS
from input_pipeline.formats.named.published import Published
from input_pipeline.formats.tfds_files import tfds_order
from input_pipeline.hashing import digest_of
from input_pipeline.io.files import cache_folder, likely_folders
from input_pipeline.io.resources import ranges
from input_pipeline.schema import DataError
from input_pipeline.store.shards import Chunk, Contents, Piece

# One level's files, from a folder or from inside a tar archive.


class FolderFiles:
    """Names are relative to the level's folder, such as "imgs/0/sample_0.png"."""

    def __init__(self, folder: Path) -> None:
        self.origin = str(folder)
        self.stats = dict(_walk(self.origin))
        self.sizes = {name: size for name, (size, _) in self.stats.items()}

    def file(self, name: str) -> PhotoFile:
        return PhotoFile(f"{self.origin}/{name}", self.sizes[name])

    def close(self) -> None:
        pass


def _walk(folder: str, prefix: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_file():
                yield prefix + entry.name, ((stat := entry.stat()).st_size, stat.st_mtime_ns)
            elif entry.is_dir() and prefix.count("/") < 2:  # deep enough for imgs/N/, and ends link loops
                yield from _walk(entry.path, f"{prefix}{entry.name}/")


class ArchiveFiles:
    """A compressed archive reads only forwards, so one pass copies the level into a nameless file."""

    def __init__(self, archive: Path, level_folder: str) -> None:
        import tqdm

        self.origin = f"{archive}/{level_folder}"
        self.sizes: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        self._spool = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        bar = {"total": archive.stat().st_size, "desc": f"Reading {archive.name}", "delay": 1}
        try:
            with archive.open("rb") as plain, tqdm.tqdm.wrapattr(plain, "read", **bar) as file:
                self._copy(tarfile.open(fileobj=file, mode="r|*"), level_folder)  # noqa: SIM115
        except (tarfile.TarError, EOFError, zlib.error) as error:
            self.close()
            raise DataError(f"{archive} is not a whole tar archive: {error}. Replace it.") from None

    def _copy(self, tar: tarfile.TarFile, level_folder: str) -> None:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep millions of headers
            name = f"/{member.name}".partition(f"/{level_folder}/")[2]
            if name and "/." not in f"/{name}" and member.isfile() and (file := tar.extractfile(member)):
                self._offsets[name], self.sizes[name] = self._spool.tell(), member.size
                self._spool.write(file.read())

    def file(self, name: str) -> PhotoFile:
        self._spool.seek(self._offsets[name])
        return PhotoFile(f"{self.origin}/{name}", self.sizes[name], data=self._spool.read(self.sizes[name]))

    def close(self) -> None:
        self._spool.close()


# The release's metadata files: text despite their .npy names, or real NumPy arrays of text.


class Entry(NamedTuple):
    image: str  # relative to the level's folder
    label: int
    key: str  # TFDS orders by it
    where: str  # the file and line that say so


def parse_metadata(data: bytes, filename: str) -> Iterator[Entry]:
    lines = _array_lines(data, filename) if data.startswith(b"\x93NUMPY") else data.splitlines()
    if not data.strip():
        raise DataError(
            f"{filename} is empty, so its images would be left out and the splits would not be the "
            "benchmark's. Restore it, or delete it from the unpacked release to do without those images."
        )
    for number, raw in enumerate(lines, 1):
        line, where = raw.decode("utf-8-sig", errors="replace"), f"{filename}, line {number}"
        if not (columns := line.split()):
            continue
        image = PurePosixPath(*columns[:2])
        if len(columns) < 4 or columns[3] not in ("0", "1") or image.is_absolute() or ".." in image.parts:
            raise DataError(
                f"{where}: expected a folder, a file, an index and a label of 0 or 1, as in "
                f"'imgs/0 sample_0.png 0 1', but found {line[:80]!r}. Mend or remove the line."
            )
        yield Entry(str(image), int(columns[3]), f"{columns[0]}_{columns[1]}_{number}", where)


def _array_lines(data: bytes, filename: str) -> list[bytes]:
    """Reads the header itself, so that a false size allocates nothing and a pickle never runs."""
    try:
        file, npy = io.BytesIO(data), np.lib.format
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        if dtype.kind not in "SU" or len(shape) != 2 or 0 in shape:
            raise ValueError(f"it holds {dtype} of shape {shape}")
        table = np.frombuffer(file.read(), dtype, math.prod(shape)).reshape(
            shape, order="F" if fortran else "C"
        )
        return [" ".join(row).encode() for row in table.astype(str).tolist()]
    except Exception as error:  # NumPy's header parser raises many kinds
        raise DataError(f"{filename} is not a whole table of text: {error}. Replace it.") from None


# The Long Range Arena's Pathfinder files, in the benchmark's order. Each level is a split.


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


# Pathfinder's hard level in the random splits on which S4 and S5 report, without torch.


_SEED, _HELD_OUT_SHARE = 42, 0.1


class S5Splits(Release):
    splits = ("train", "validation", "test")

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.name += "_s5"

    def level_of(self, split: str) -> str:
        return "hard"

    def arranged(self, split: str, entries: Sequence[Entry]) -> list[Entry]:
        """They read the metadata files by number, and cut a permutation of the lines."""
        listed = sorted(entries, key=lambda entry: list(map(int, re.findall(r"\d+", entry.where)[-2:])))
        count, held_out = len(listed), int(_HELD_OUT_SHARE * len(listed))
        if not held_out:
            raise DataError(f"{count} images are too few for S5's splits. Use the whole release.")
        parts = np.split(torch_permutation(count, _SEED), [count - 2 * held_out, count - held_out])
        return [listed[index] for index in parts[self.splits.index(split)]]


def torch_permutation(count: int, seed: int) -> np.ndarray:
    """What `torch.randperm` gives on a CPU: a Fisher-Yates shuffle by the Mersenne Twister's raw words."""
    order = list(range(count))
    for place, word in enumerate(np.random.RandomState(seed).randint(2**32, size=count, dtype="u4").tolist()):
        other = place + word % (count - place)
        order[place], order[other] = order[other], order[place]
    return np.array(order)


SPLITS = [S5Splits(side) for side in LOOKS]
