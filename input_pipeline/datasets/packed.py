"""The members of a tar or zip file, one at a time."""

import functools
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
