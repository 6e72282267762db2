"""A zip or tar of any other format. It is unpacked once, into the cache."""

import contextlib
import dataclasses
import errno
import functools
import io
import json
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from input_pipeline.formats.dataset import READER_VERSION, Request
from input_pipeline.formats.image_files import MAY_PASS, reason_for, stamp_of, why_unreadable
from input_pipeline.formats.listing import ARCHIVES, LISTS, bare_name, is_litter
from input_pipeline.hashing import digest_of
from input_pipeline.io.files import cache_folder, check_room
from input_pipeline.io.resources import progress_bar
from input_pipeline.schema import AmbiguityError, DataError

# The members of a tar or zip file, one at a time.


DAMAGE = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]  # of a tar, only until the next member is taken
    offset: int = 0  # where its bytes lie, if they are not compressed
    link: str | None = None  # the member that it stands for, or "" for what is neither file nor link


def tar_members(file: Path) -> Iterator[Member]:
    with tarfile.open(file) as tar:
        stream: Any = tar.fileobj
        while each := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if each.isfile():
                offset = (
                    each.offset_data if isinstance(stream, io.BufferedReader) and not each.issparse() else 0
                )
                yield Member(each.name, each.size, functools.partial(tar.extractfile, each), offset)
            elif not each.isdir():
                target = str(Path(each.name).parent / each.linkname) if each.issym() else each.linkname
                yield Member(each.name, 0, io.BytesIO, link=target)
        # A file cut off between two members reads as a shorter archive, but lacks the closing block.
        if stream.tell() != tar.offset + tarfile.BLOCKSIZE or stream.read(tarfile.BLOCKSIZE).strip(b"\0"):
            raise tarfile.ReadError("it ends early, or a header is damaged")
        while (
            not isinstance(stream, io.BufferedReader)
            and stream.read(1 << 20)
            and stream.tell() < 2 * tar.offset
        ):
            pass  # its checksum comes last


def zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for each in (each for each in archive.infolist() if not each.filename.endswith(("/", "\\"))):
        link = "" if stat.S_ISLNK(each.external_attr >> 16) else None
        yield Member(
            each.filename.replace("\\", "/"), each.file_size, functools.partial(archive.open, each), link=link
        )


# Unpacking an archive that may be damaged or hostile. Only plain files are made, all inside one folder.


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


# A zip or tar of any other format. It is unpacked once, into the cache.


_RECORD = "unpacked.json"

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Request | None:
    listing = request.listing
    files = [listing.root / x for x in listing.with_suffix(ARCHIVES)] if listing else request.files(ARCHIVES)
    if not files or (listing and listing.photos):
        return None
    if listing and listing.root.is_relative_to(cache_folder() / "unpacked"):
        raise DataError(f"{files[0]} lies too deep among archives to be unpacked. Load it by that path.")
    if len(files) > 1 or (listing and listing.with_suffix(LISTS)):
        listed = ", ".join(map(str, files[:10]))
        raise DataError(
            f"{request.name} holds archives: {listed}. Load one by its path, or unpack them there."
        )
    return _unpacked(files[0], request)


def _unpacked(archive: Path, request: Request) -> Request:
    name, stamp = bare_name(archive).strip(".") or "archive", stamp_of([str(archive)])
    home = cache_folder() / "unpacked" / name / digest_of(str(archive), READER_VERSION, request.encoding)[:16]
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{home}.lock"):
        try:
            record = json.loads((home / _RECORD).read_bytes())
        except (OSError, ValueError):
            record = {}
        may_pass = any(fault.endswith(MAY_PASS) for fault in record.get("faults", ()))
        if may_pass or record.get("stamp") != stamp or not (home / name).is_dir():
            shutil.rmtree(home, ignore_errors=True)
            _log.info("Unpacking %s in %s", archive, home)
            try:
                record = {"stamp": stamp, "faults": unpack(archive, home / name, request.encoding)}
            except BaseException:
                shutil.rmtree(home, ignore_errors=True)
                raise
            (home / _RECORD).write_text(json.dumps(record))
    if faults := record["faults"]:
        if not request.options.skip_bad_files:
            listed = "".join(f"\n  {fault}" for fault in faults)
            raise DataError(
                f"Not all of {archive} can be unpacked. Fetch it again, or pass skip_bad_files=True:{listed}"
            )
        _log.warning(
            "%s: left out %d member(s) that cannot be unpacked, such as %s", archive, len(faults), faults[0]
        )
    return dataclasses.replace(request, name=str(home / name), path=home / name)
