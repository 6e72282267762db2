"""Turns a user's text file into a string."""

import logging
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.base.packages import require
from input_pipeline.photos.causes import IS_LFS_POINTER, LFS_POINTER

_MOST_BYTES = 1 << 30
# The code pages in which spreadsheets save each script. Of the Latin ones it has only the Western, as a few
# words cannot tell them apart, and the others would garble common files.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp1253", "cp1255", "cp1256")
_CJK_ENCODINGS = ("gb18030", "big5", "cp932", "cp949")

_log = logging.getLogger(__name__)


def read_text(file: str | Path, encoding: str | None) -> str:
    """Returns a file's text. Without an `encoding`, chardet chooses one."""
    if (path := Path(file)).stat().st_size > _MOST_BYTES:
        raise DataError(f"{file} is larger than the limit of 1 GiB for text. Use Parquet or WebDataset.")
    if (data := path.read_bytes()).startswith(LFS_POINTER):
        raise DataError(f"{file}: {IS_LFS_POINTER}.")
    chosen = (
        encoding
        or require("chardet").detect(
            data, max_bytes=len(data) + 1, include_encodings=(*_ENCODINGS, *_CJK_ENCODINGS)
        )["encoding"]
    )
    if not (encoding or str(chosen).lower().startswith(("utf", "ascii"))):
        _log.info("%s is read as %s. If that is wrong, pass encoding=.", file, chosen)
    try:
        return data.decode(chosen or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(
            f"{file} is not text in {chosen or 'a known encoding'} ({error}). Pass its encoding=, or save it "
            "as CSV or text in UTF-8."
        ) from None
