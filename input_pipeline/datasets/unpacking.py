"""Unpacking an archive that may be damaged or hostile. Only plain files are made, all inside one folder."""

import contextlib
import errno
import functools
import os
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from input_pipeline.base.disk import check_room
from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.base.parallel import progress_bar
from input_pipeline.datasets.listing import is_litter
from input_pipeline.datasets.packed import DAMAGE, Member, tar_members, zip_members
from input_pipeline.datasets.patterns import bare_name
from input_pipeline.datasets.photo_files import reason_for, why_unreadable

_ALWAYS_ALLOWED, _MOST_GROWTH = 1 << 30, 100
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DEFLATE64, _ENCRYPTED = 9, 1
_ZIP_ENCODINGS = {"Western Europe or America": "cp850", "China": "gbk", "Japan": "cp932", "Russia": "cp866"}
_MOST_MEMBERS = 20_000_000
_CHECKED_AHEAD = 64 << 20  # a smaller member's lack of room shows when it is written


def unpack(archive: Path, folder: Path, encoding: str | None = None) -> list[str]:
    """Returns what is wrong with each member that was left out. Zips within it are unpacked too.

    `encoding` is that of the names in a zip that does not mark them as UTF-8.
    """
    folder.mkdir(parents=True)
    with progress_bar("Unpacking", None, unit=" files") as bar:
        unpacker = _Unpacker(archive, bar, encoding or "utf-8")
        for inner in unpacker.unpack(archive, folder):
            unpacker.unpack(inner, _folder_for(inner))
            inner.unlink()
    return unpacker.faults


def _folder_for(inner: Path) -> Path:
    """Beside it, if all that it holds is in a folder of its own name; otherwise in such a folder."""
    with zipfile.ZipFile(inner) as opened:
        tops = {name.partition("/")[0] for name in opened.namelist()}
    is_wrapped = {name for name in tops if not is_litter(name)} == {bare_name(inner)}
    return inner.parent if is_wrapped else inner.with_name(bare_name(inner))


class _Unpacker:
    def __init__(self, archive: Path, bar: Any, encoding: str) -> None:
        self._encoding = encoding
        self._archive, self._bar, self.faults = archive, bar, list[str]()
        self._most_bytes = max(_ALWAYS_ALLOWED, _MOST_GROWTH * archive.stat().st_size)
        self._bytes = self._count = 0

    def unpack(self, archive: Path, folder: Path) -> list[Path]:
        """Returns the zips that it held."""
        before, zips = self._count, list[Path]()
        folder.mkdir(exist_ok=True)
        try:
            if not archive.name.lower().endswith(".zip"):
                self._write_all(tar_members(archive), folder, zips)
                return zips
            with zipfile.ZipFile(archive, metadata_encoding=self._encoding) as opened:
                self._check_methods(opened)
                self._admit(sum(each.file_size for each in opened.infolist()), len(opened.infolist()), folder)
                self._write_all(zip_members(opened), folder, zips)
        except UnicodeDecodeError:
            raise AmbiguityError(
                f"The names in {archive} are not in {self._encoding}, and a zip does not say what encoding "
                "Windows used.",
                *(
                    (f"If it was made in {where}", {"encoding": name})
                    for where, name in _ZIP_ENCODINGS.items()
                ),
            ) from None
        except DAMAGE as error:
            fault = f"{archive}: {why_unreadable(archive, 'zip or tar', error)}"
            if self._count == before:
                raise DataError(f"{fault}. Fetch it again.") from None
            self.faults.append(fault)
        return zips

    def _check_methods(self, opened: zipfile.ZipFile) -> None:
        for each in opened.infolist():
            if each.compress_type not in _METHODS or each.flag_bits & _ENCRYPTED:
                method = "Deflate64" if each.compress_type == _DEFLATE64 else f"method {each.compress_type}"
                why = "needs a password" if each.flag_bits & _ENCRYPTED else f"is compressed with {method}"
                raise DataError(
                    f"{self._archive} {why}, which Python cannot unpack. Unpack it yourself, with unzip or "
                    "7-Zip, and load the folder."
                )

    def _admit(self, size: int, count: int, folder: Path) -> None:
        if self._bytes + size > self._most_bytes or self._count + count > _MOST_MEMBERS:
            raise DataError(
                f"{self._archive} unpacks to more than the limit: {_MOST_GROWTH} times its size or 1 GiB, "
                f"and {_MOST_MEMBERS:,} files. If you trust it, unpack it yourself and load the folder."
            )
        if size > _CHECKED_AHEAD:
            check_room(folder, size, f"Unpacking {self._archive}")

    def _write_all(self, members: Iterable[Member], folder: Path, zips: list[Path]) -> None:
        links = []
        for member in members:
            self._admit(member.size, 1, folder)
            self._bytes, self._count = self._bytes + member.size, self._count + 1
            if not (path := _inside(folder, member.name)):
                raise DataError(
                    f"{self._archive} would write outside its folder, to {member.name!r}. Do not use it."
                )
            if member.link is not None:
                links.append((member, path))
            elif self._write(member, path) and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
                zips.append(path)
            self._bar.update()
        for member, path in links:
            target = _inside(folder, os.path.normpath(member.link or ".."))
            if target and target.is_file():
                self._admit(size := target.stat().st_size, 0, folder)
                self._bytes += size
                self._write(member._replace(open=functools.partial(target.open, "rb")), path)
            else:
                self.faults.append(f"{member.name}: it is a link or a device, and no file of the archive")

    def _write(self, member: Member, path: Path) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as packed, path.open("wb") as file:
                shutil.copyfileobj(packed, file)
        except (*DAMAGE, RuntimeError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise DataError(
                    f"Could not unpack {self._archive}: {error}. Set INPUT_PIPELINE_CACHE to another folder."
                ) from None
            with contextlib.suppress(OSError):
                path.unlink()
            self.faults.append(f"{member.name}: {reason_for(error)}")
            return False
        return True


def _inside(folder: Path, name: str) -> Path | None:
    parts = re.split(r"[/\\]", name)
    return None if ".." in parts or not parts[0] or re.match(r"[A-Za-z]:", name) else folder / name
