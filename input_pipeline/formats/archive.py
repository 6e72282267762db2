"""A zip or tar archive is unpacked once into the cache, and then loaded as a folder.

The extensions are `.zip`, `.tar`, `.tar.gz`, `.tgz`, `.tar.bz2` and `.tar.xz`. Zip files directly inside the
archive are unpacked too. Path templates and patterns start at the top of the archive. A zip whose file names
are not in UTF-8 needs `encoding`.

The unpacked files stay in the cache, in addition to the store, until you run
`python -m input_pipeline cache clear NAME`.

**Safety.** Unpacking writes only regular files, and only inside the archive's folder in the cache. In a tar,
a link to another member becomes a copy of it. Any other link is a bad file. If a member's name leads outside
the folder, the whole archive is rejected.

**Limits.** An archive can unpack to 100 times its size or 1 GiB, whichever is more, and to 20 million files.
Unpack it yourself if it is larger, has a password, or is compressed with Deflate64.
"""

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
from input_pipeline.formats.image_files import TRANSIENT_NOTE, reason_for, stamp_of, why_unreadable
from input_pipeline.formats.listing import ARCHIVES, TEXT_TABLES, bare_name, is_junk
from input_pipeline.hashing import digest_of
from input_pipeline.io.files import cache_folder, check_space
from input_pipeline.io.resources import progress_bar
from input_pipeline.schema import AmbiguityError, DataError

# What reading a damaged archive can raise.
ARCHIVE_ERRORS = (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)

_RECORD = "unpacked.json"  # It holds the archive's stamp, and the faults of the members that were left out.

# An archive may unpack to _MAX_GROWTH times its size, or to _BYTES_ALWAYS_ALLOWED if that is more.
_MAX_GROWTH = 100
_BYTES_ALWAYS_ALLOWED = 1 << 30
_MAX_MEMBERS = 20_000_000
_BYTES_WORTH_A_ROOM_CHECK = 64 << 20  # For less than this, a full disk is noticed when writing fails.

_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DEFLATE64 = 9
_ENCRYPTED_FLAG = 1
_ZIP_ENCODINGS = {"Western Europe or America": "cp850", "China": "gbk", "Japan": "cp932", "Russia": "cp866"}

_log = logging.getLogger(__name__)


def recognise(request: Request) -> Request | None:
    """Recognises an archive, or a folder that holds just one, and returns a request for its contents."""
    listing = request.listing
    files = [listing.root / x for x in listing.with_suffix(ARCHIVES)] if listing else request.files(ARCHIVES)
    if not files or (listing and listing.photos):
        return None
    if listing and listing.root.is_relative_to(cache_folder() / "unpacked"):
        raise DataError(f"{files[0]} lies too deep among archives to be unpacked. Load it by that path.")
    if len(files) > 1 or (listing and listing.with_suffix(TEXT_TABLES)):
        listed = ", ".join(map(str, files[:10]))
        raise DataError(
            f"{request.name} holds archives: {listed}. Load one by its path, or unpack them there."
        )
    archive = files[0]
    folder, faults = _unpack_once(archive, request.encoding)
    if faults and not request.options.skip_bad_files:
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise DataError(
            f"Not all of {archive} can be unpacked. Fetch it again, or pass skip_bad_files=True:{listed}"
        )
    if faults:
        message = "%s: left out %d member(s) that cannot be unpacked, such as %s"
        _log.warning(message, archive, len(faults), faults[0])
    return dataclasses.replace(request, name=str(folder), path=folder)


def _unpack_once(archive: Path, encoding: str | None) -> tuple[Path, list[str]]:
    """Returns the archive's folder in the cache and its members' faults, unpacking it if it has changed."""
    name = bare_name(archive).strip(".") or "archive"
    stamp = stamp_of([str(archive)])
    home = cache_folder("unpacked") / name / digest_of(str(archive), READER_VERSION, encoding)[:16]
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{home}.lock"):
        try:
            record = json.loads((home / _RECORD).read_bytes())
        except (OSError, ValueError):
            record = {}
        should_retry = any(fault.endswith(TRANSIENT_NOTE) for fault in record.get("faults", ()))
        if should_retry or record.get("stamp") != stamp or not (home / name).is_dir():
            shutil.rmtree(home, ignore_errors=True)
            _log.info("Unpacking %s in %s", archive, home)
            try:
                record = {"stamp": stamp, "faults": _unpack(archive, home / name, encoding)}
            except BaseException:
                shutil.rmtree(home, ignore_errors=True)
                raise
            (home / _RECORD).write_text(json.dumps(record))
    return home / name, record["faults"]


def _unpack(archive: Path, folder: Path, encoding: str | None) -> list[str]:
    """Unpacks an archive and the zips directly inside it. Returns the fault of each member left out.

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
    """Returns where to unpack an inner zip so that its files end up in one folder of the zip's name."""
    with zipfile.ZipFile(inner) as opened:
        top_names = {name.partition("/")[0] for name in opened.namelist()}
    has_that_folder = {name for name in top_names if not is_junk(name)} == {bare_name(inner)}
    return inner.parent if has_that_folder else inner.with_name(bare_name(inner))


class Member(NamedTuple):
    """One entry of an archive, other than a folder.

    Attributes:
        name: Its path in the archive.
        size: Its length in bytes, when unpacked.
        open: Opens its bytes. For a tar, this works only until the next member is taken.
        offset: Where its bytes lie in the archive, or 0 if they are compressed.
        link: For a link, the member that it points to. It is "" for a device or a zip's link.
    """

    name: str
    size: int
    open: Callable[[], Any]
    offset: int = 0
    link: str | None = None


def tar_members(file: Path) -> Iterator[Member]:
    """Yields a tar's members in order, and raises one of ARCHIVE_ERRORS if the file is not whole."""
    with tarfile.open(file) as tar:
        stream: Any = tar.fileobj
        is_compressed = not isinstance(stream, io.BufferedReader)
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Otherwise it keeps them all in memory.
            if entry.isfile():
                offset = 0 if is_compressed or entry.issparse() else entry.offset_data
                yield Member(entry.name, entry.size, functools.partial(tar.extractfile, entry), offset)
            elif not entry.isdir():
                target = str(Path(entry.name).parent / entry.linkname) if entry.issym() else entry.linkname
                yield Member(entry.name, 0, io.BytesIO, link=target)
        # A file cut off between two members reads as a shorter archive, but lacks the closing block.
        if stream.tell() != tar.offset + tarfile.BLOCKSIZE or stream.read(tarfile.BLOCKSIZE).strip(b"\0"):
            raise tarfile.ReadError("it ends early, or a header is damaged")
        # A compressed stream's checksum comes last, and is checked when it is reached.
        while is_compressed and stream.read(1 << 20) and stream.tell() < 2 * tar.offset:
            pass


def _zip_members(archive: zipfile.ZipFile) -> Iterator[Member]:
    for entry in archive.infolist():
        name = entry.filename.replace("\\", "/")
        if not name.endswith("/"):
            link = "" if stat.S_ISLNK(entry.external_attr >> 16) else None
            yield Member(name, entry.file_size, functools.partial(archive.open, entry), link=link)


class _Unpacker:
    """Unpacks an archive and its inner zips, which share its limits and its list of `faults`."""

    def __init__(self, archive: Path, bar: Any, encoding: str) -> None:
        self._archive, self._bar, self._encoding = archive, bar, encoding
        self._max_bytes = max(_BYTES_ALWAYS_ALLOWED, _MAX_GROWTH * archive.stat().st_size)
        self._bytes = self._count = 0
        self.faults: list[str] = []

    def unpack(self, archive: Path, folder: Path) -> list[Path]:
        """Unpacks one archive into `folder`, and returns the zips that it held."""
        count_before, zips = self._count, list[Path]()
        folder.mkdir(exist_ok=True)
        try:
            if not archive.name.lower().endswith(".zip"):
                self._write_all(tar_members(archive), folder, zips)
                return zips
            with zipfile.ZipFile(archive, metadata_encoding=self._encoding) as opened:
                entries = opened.infolist()
                self._check_methods(entries)
                self._check_limits(sum(entry.file_size for entry in entries), len(entries), folder)
                self._write_all(_zip_members(opened), folder, zips)
        except UnicodeDecodeError:
            fixes = [(f"If it was made in {where}", {"encoding": x}) for where, x in _ZIP_ENCODINGS.items()]
            raise AmbiguityError(
                f"The names in {archive} are not in {self._encoding}, and a zip does not say what encoding "
                "Windows used.",
                *fixes,
            ) from None
        except ARCHIVE_ERRORS as error:
            fault = f"{archive}: {why_unreadable(archive, 'zip or tar', error)}"
            if self._count == count_before:
                raise DataError(f"{fault}. Fetch it again.") from None
            self.faults.append(fault)
        return zips

    def _check_methods(self, entries: Iterable[zipfile.ZipInfo]) -> None:
        for entry in entries:
            if entry.flag_bits & _ENCRYPTED_FLAG:
                problem = "needs a password"
            elif entry.compress_type == _DEFLATE64:
                problem = "is compressed with Deflate64"
            elif entry.compress_type not in _ZIP_METHODS:
                problem = f"is compressed with method {entry.compress_type}"
            else:
                continue
            raise DataError(
                f"{self._archive} {problem}, which Python cannot unpack. Unpack it yourself, with unzip or "
                "7-Zip, and load the folder."
            )

    def _check_limits(self, size: int, count: int, folder: Path) -> None:
        """Raises a DataError unless `count` more files with `size` more bytes may be written."""
        if self._bytes + size > self._max_bytes or self._count + count > _MAX_MEMBERS:
            raise DataError(
                f"{self._archive} unpacks to more than the limit: {_MAX_GROWTH} times its size or 1 GiB, "
                f"and {_MAX_MEMBERS:,} files. If you trust it, unpack it yourself and load the folder."
            )
        if size > _BYTES_WORTH_A_ROOM_CHECK:
            check_space(folder, size, f"Unpacking {self._archive}")

    def _write_all(self, members: Iterable[Member], folder: Path, zips: list[Path]) -> None:
        """Writes the members, and adds the zips among them to `zips`. A link becomes a copy of its target."""
        links = []
        for member in members:
            self._check_limits(member.size, 1, folder)
            self._bytes += member.size
            self._count += 1
            path = _path_inside(folder, member.name)
            if not path:
                raise DataError(
                    f"{self._archive} would write outside its folder, to {member.name!r}. Do not use it."
                )
            if member.link is not None:
                links.append((member, path))
            elif self._write(member, path) and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
                zips.append(path)
            self._bar.update()
        for member, path in links:
            target = _path_inside(folder, os.path.normpath(member.link or ".."))
            if target and target.is_file():
                size = target.stat().st_size
                self._check_limits(size, 0, folder)
                self._bytes += size
                self._write(member._replace(open=functools.partial(target.open, "rb")), path)
            else:
                self.faults.append(f"{member.name}: it is a link or a device, and no file of the archive")

    def _write(self, member: Member, path: Path) -> bool:
        """Writes one member and returns True, or notes its fault and returns False."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as packed, path.open("wb") as file:
                shutil.copyfileobj(packed, file)
        except (*ARCHIVE_ERRORS, RuntimeError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise DataError(
                    f"Could not unpack {self._archive}: {error}. Set INPUT_PIPELINE_CACHE to another folder."
                ) from None
            with contextlib.suppress(OSError):
                path.unlink()
            self.faults.append(f"{member.name}: {reason_for(error)}")
            return False
        return True


def _path_inside(folder: Path, name: str) -> Path | None:
    """Returns `folder / name`, or None if that could lie outside the folder."""
    parts = re.split(r"[/\\]", name)
    return None if ".." in parts or not parts[0] or re.match(r"[A-Za-z]:", name) else folder / name
