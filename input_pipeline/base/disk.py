"""Finding out that something will not fit before writing it."""

import math
import shutil
from pathlib import Path

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder

_MOST_IN_SAMPLE, _ROWS_PER_SAMPLED = 64, 8


def spread_rows(size: int) -> range:
    """A few rows from all over, to judge the size of the rest by."""
    return range(0, size, max(size // _MOST_IN_SAMPLE, _ROWS_PER_SAMPLED))


def free_bytes(folder: Path) -> float:
    """`folder` must exist. Some network mounts report no size at all, and are trusted."""
    total, _, free = shutil.disk_usage(folder)
    return free if total else math.inf


def check_room(folder: Path, needed: int, what: str, *, has_photos: bool = False) -> None:
    if needed > (free := free_bytes(folder)):
        in_cache = folder.is_relative_to(cache_folder())
        elsewhere = "set INPUT_PIPELINE_CACHE to" if in_cache else "choose"
        shrink = " A smaller store_size also makes photos take less." if has_photos else ""
        raise DataError(
            f"{what} needs about {in_words(needed)}, but the disk of {folder} has {in_words(free)} free. "
            f"Free some space, or {elsewhere} a folder on a larger disk.{shrink}"
        )


def in_words(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:,.1f} {name}"
