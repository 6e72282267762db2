"""`pathfinder32`, `pathfinder64`, `pathfinder128` and `pathfinder256` are the Long Range Arena's images.

Download `lra_release.gz` yourself, and put it in `data_dir`, packed or unpacked. Its metadata files can be
text or NumPy arrays. To generate similar images instead, use `ip.pathfinder`.

**The benchmark's splits.** Each level of difficulty is a split: `easy`, `intermediate` or `hard`. The
examples are in the benchmark's order, so a slice such as `hard[:80%]` selects the same ones. The release has
one empty image file, which is left out after slicing.

**S4 and S5's splits.** Those papers divide the hard level 80/10/10 at random, using PyTorch with seed 42.
Names such as `pathfinder32_s5` and `pathfinder128_s5` give exactly those splits, as `train`, `validation` and
`test`. They do not need PyTorch. They do need the release's own files, because a TFDS copy has lost the
original order.

A malformed line of metadata, or one that names a missing or unreadable image, raises a `DataError` with its
file and line number. An empty metadata file is an error too.
"""

# The release has a folder for each resolution, and in it a folder for each level of difficulty. A level's
# metadata/N.npy files list its images and their labels.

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
from input_pipeline.formats.named.pathfinder_generator import CLASS_NAMES, LEVELS, STYLES
from input_pipeline.formats.named.published import Published
from input_pipeline.formats.tfds_files import tfds_order
from input_pipeline.hashing import digest_of
from input_pipeline.images.decode import NPY, npy_header
from input_pipeline.io.files import cache_folder, likely_folders
from input_pipeline.io.resources import ranges
from input_pipeline.schema import DataError
from input_pipeline.store.shards import Chunk, Contents, Piece

_PIXELS_PER_CHUNK = 1 << 20
_MAX_FAULTS_SHOWN = 10
_S5_SEED = 42
_S5_HELD_OUT_FRACTION = 0.1


class Entry(NamedTuple):
    """One line of a metadata file.

    Attributes:
        image: The image's path, relative to the level's folder.
        label: 1 if a path joins the two discs, and otherwise 0.
        key: The string whose hash gives the example's position in TFDS's order.
        location: The metadata file and the line's number.
    """

    image: str
    label: int
    key: str
    location: str


class Release(Published):
    """The release at one resolution. Each level of difficulty is a split."""

    splits: Sequence[str] = tuple(LEVELS)

    def __init__(self, side: int) -> None:
        self.name = self._folder = f"pathfinder{side}"
        self.shape = (side, side, 1)
        self._side = side

    def level_of(self, split: str) -> str:
        """Returns the level that a split's images come from."""
        return split

    def split_entries(self, split: str, entries: Sequence[Entry]) -> list[Entry]:
        """Returns a split's entries in order, given all the entries of its level."""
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
        candidates = [path for path in likely_folders(folder, ["lra", "pathfinder"]) if path.is_dir()]
        for candidate in candidates:
            level = candidate / LEVELS[self.level_of(split)].folder
            if candidate.name == self._folder and (level / "metadata").is_dir():
                return [level]
        # An archive that is named for another resolution cannot hold this one.
        pattern = rf"(lra_release|pathfinder({self._side})?(?!\d)).*\.(gz|tgz|tar)"
        files = (file for candidate in candidates for file in sorted(candidate.glob("[lp]*")))
        return next(([file] for file in files if re.fullmatch(pattern, file.name) and file.is_file()), None)

    def stamp(self, files: list[Path]) -> str:
        return digest_of(_FolderFiles(files[0]).stats) if files[0].is_dir() else super().stamp(files)

    def read(self, split: str, files: list[Path]) -> Contents:
        level_folder = f"{self._folder}/{LEVELS[self.level_of(split)].folder}"
        level = _FolderFiles(files[0]) if files[0].is_dir() else _ArchiveFiles(files[0], level_folder)
        try:
            entries = self.split_entries(split, _read_entries(level))
        except DataError:
            level.close()
            raise
        empty = {
            row: f"{entry.image}: the file is empty"
            for row, entry in enumerate(entries)
            if level.sizes[entry.image] == 0
        }
        pieces = self._pieces(level, entries)
        names = {"label": CLASS_NAMES}
        return Contents(pieces, len(entries), names, level.origin, "Decoding", _check_decoded, skipped=empty)

    def _pieces(self, level: "_LevelFiles", entries: Sequence[Entry]) -> Iterator[Piece]:
        with contextlib.closing(level):
            for rows in ranges(len(entries), _PIXELS_PER_CHUNK // self._side**2):
                chunk = entries[rows.start : rows.stop]
                files = [level.file(entry.image) for entry in chunk]
                yield functools.partial(_decode_chunk, self._side, chunk, files)


class S5Release(Release):
    """The hard level, divided into the splits of the S4 and S5 papers. It does not need torch."""

    splits = ("train", "validation", "test")

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.name += "_s5"

    def level_of(self, split: str) -> str:
        return "hard"

    def split_entries(self, split: str, entries: Sequence[Entry]) -> list[Entry]:
        """Reads the metadata files in numeric order and cuts a permutation of their lines, as S5 does."""

        def file_and_line(entry: Entry) -> list[int]:
            return [int(number) for number in re.findall(r"\d+", entry.location)[-2:]]

        ordered = sorted(entries, key=file_and_line)
        count = len(ordered)
        held_out = int(_S5_HELD_OUT_FRACTION * count)
        if not held_out:
            raise DataError(f"{count} images are too few for S5's splits. Use the whole release.")
        parts = np.split(_torch_permutation(count, _S5_SEED), [count - 2 * held_out, count - held_out])
        return [ordered[index] for index in parts[self.splits.index(split)]]


def _torch_permutation(count: int, seed: int) -> np.ndarray:
    """Returns `torch.randperm`'s result on a CPU: a Fisher-Yates shuffle by raw Mersenne Twister output."""
    order = list(range(count))
    draws = np.random.RandomState(seed).randint(2**32, size=count, dtype="u4").tolist()
    for index, draw in enumerate(draws):
        other = index + draw % (count - index)
        order[index], order[other] = order[other], order[index]
    return np.array(order)


class _FolderFiles:
    """The files of an unpacked level. Their names are relative to its folder, as "imgs/0/sample_0.png" is."""

    def __init__(self, folder: Path) -> None:
        self.origin = str(folder)
        self.stats = dict(_walk(self.origin))
        self.sizes = {name: size for name, (size, _) in self.stats.items()}

    def file(self, name: str) -> PhotoFile:
        return PhotoFile(f"{self.origin}/{name}", self.sizes[name])

    def close(self) -> None:
        pass


def _walk(folder: str, prefix: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
    """Yields each file's relative name, with its size and modification time."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_file():
                stat = entry.stat()
                yield prefix + entry.name, (stat.st_size, stat.st_mtime_ns)
            elif entry.is_dir() and prefix.count("/") < 2:  # This reaches imgs/N/, and ends loops of links.
                yield from _walk(entry.path, f"{prefix}{entry.name}/")


class _ArchiveFiles:
    """The files of a level inside a tar archive.

    A compressed archive can only be read forwards, so one pass copies the level into a temporary file.
    """

    def __init__(self, archive: Path, level_folder: str) -> None:
        import tqdm

        self.origin = f"{archive}/{level_folder}"
        self.sizes: dict[str, int] = {}
        self._offsets: dict[str, int] = {}
        self._scratch = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        progress = {"total": archive.stat().st_size, "desc": f"Reading {archive.name}", "delay": 1}
        try:
            with archive.open("rb") as raw, tqdm.tqdm.wrapattr(raw, "read", **progress) as file:
                self._copy_level(tarfile.open(fileobj=file, mode="r|*"), level_folder)  # noqa: SIM115
        except (tarfile.TarError, EOFError, zlib.error) as error:
            self.close()
            raise DataError(f"{archive} is not a whole tar archive: {error}. Replace it.") from None

    def _copy_level(self, tar: tarfile.TarFile, level_folder: str) -> None:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep millions of headers.
            name = f"/{member.name}".partition(f"/{level_folder}/")[2]
            is_hidden = "/." in f"/{name}"
            if name and not is_hidden and member.isfile() and (file := tar.extractfile(member)):
                self._offsets[name], self.sizes[name] = self._scratch.tell(), member.size
                self._scratch.write(file.read())

    def file(self, name: str) -> PhotoFile:
        self._scratch.seek(self._offsets[name])
        return PhotoFile(f"{self.origin}/{name}", self.sizes[name], data=self._scratch.read(self.sizes[name]))

    def close(self) -> None:
        self._scratch.close()


_LevelFiles = _FolderFiles | _ArchiveFiles


def _read_entries(level: _LevelFiles) -> list[Entry]:
    """Returns the entries of all a level's metadata files, after checking that their images exist."""
    entries: list[Entry] = []
    for name in sorted(name for name in level.sizes if re.fullmatch(r"metadata/[^/]+\.npy", name)):
        entries += parse_metadata(level.file(name).read(), f"{level.origin}/{name}")
    if not entries:
        raise DataError(f"{level.origin} has no metadata/N.npy that lists an image. Use the whole release.")
    missing = [f"{entry.location}: {entry.image}" for entry in entries if entry.image not in level.sizes]
    _raise_if_any(missing, "are missing")
    return entries


def parse_metadata(data: bytes, filename: str) -> Iterator[Entry]:
    """Yields the entries of one metadata file.

    Args:
        data: The file's bytes. The release's files are plain text despite their .npy names, but real NumPy
            arrays of strings are read too.
        filename: The file's name, for messages.

    Raises:
        DataError: If the file is empty or damaged, or a line is malformed.
    """
    if not data.strip():
        raise DataError(
            f"{filename} is empty, so its images would be left out and the splits would not be the "
            "benchmark's. Restore it, or delete it from the unpacked release to do without those images."
        )
    lines = _npy_lines(data, filename) if data.startswith(NPY) else data.splitlines()
    for number, raw in enumerate(lines, 1):
        line = raw.decode("utf-8-sig", errors="replace")
        if not (columns := line.split()):
            continue
        location = f"{filename}, line {number}"
        image = PurePosixPath(*columns[:2])
        if len(columns) < 4 or columns[3] not in ("0", "1") or image.is_absolute() or ".." in image.parts:
            raise DataError(
                f"{location}: expected a folder, a file, an index and a label of 0 or 1, as in "
                f"'imgs/0 sample_0.png 0 1', but found {line[:80]!r}. Fix or remove the line."
            )
        yield Entry(str(image), int(columns[3]), f"{columns[0]}_{columns[1]}_{number}", location)


def _npy_lines(data: bytes, filename: str) -> list[bytes]:
    """Returns the rows of a .npy array of strings as lines of text.

    This does not use `np.load`, so that a false size in the header allocates nothing and a pickle never runs.
    """
    try:
        file = io.BytesIO(data)
        shape, is_fortran, dtype = npy_header(file)
        if dtype.kind not in "SU" or len(shape) != 2 or 0 in shape:
            raise ValueError(f"it holds {dtype} of shape {shape}")
        cells = np.frombuffer(file.read(), dtype, math.prod(shape))
        table = cells.reshape(shape, order="F" if is_fortran else "C")
        return [" ".join(row).encode() for row in table.astype(str).tolist()]
    except Exception as error:  # NumPy's header parser raises many types of error.
        raise DataError(f"{filename} is not a whole table of text: {error}. Replace it.") from None


def _decode_chunk(side: int, entries: Sequence[Entry], files: Sequence[PhotoFile]) -> Chunk:
    images = np.zeros((len(files), side, side, 1), np.uint8)
    faults = {}
    for row, (entry, file) in enumerate(zip(entries, files, strict=True)):
        try:
            if data := file.read():
                images[row, ..., 0] = _decode_gray(data, side)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            faults[row] = f"{entry.location}: {entry.image}: {reason}"
    return Chunk({"image": images, "label": np.array([entry.label for entry in entries], np.int32)}, faults)


def _decode_gray(data: bytes, side: int) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    if image.size != (side, side):
        raise ValueError(f"it is {image.width} x {image.height}, not {side} x {side}")
    return np.asarray(image.convert("L"))


def _check_decoded(faults: Mapping[int, str]) -> None:
    _raise_if_any(sorted(faults.values()), "cannot be read")


def _raise_if_any(faults: list[str], problem: str) -> None:
    if faults:
        shown = [*faults[:_MAX_FAULTS_SHOWN], "..."] if len(faults) > _MAX_FAULTS_SHOWN else faults
        heading = f"{len(faults):,} listed images {problem}. Restore them, or remove their lines:"
        raise DataError("\n  ".join([heading, *shown]))


RELEASES = [Release(side) for side in STYLES]
S5_RELEASES = [S5Release(side) for side in STYLES]
