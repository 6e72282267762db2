"""One level's files, from a folder or from inside a tar archive."""

import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.datasets.photo_files import PhotoFile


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
