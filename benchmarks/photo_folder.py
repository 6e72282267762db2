"""Makes a large folder of photos from links to a few. A store has its own copy of each link's bytes."""

import os
from pathlib import Path

from input_pipeline.support import photos_under

_LEAST_PHOTOS = 10_000  # far more than a processor's cache holds, even when stored small


def enlarged(folder: str, scratch: Path, count: int = _LEAST_PHOTOS) -> str:
    """Returns `folder` if it has `count` photos. Otherwise makes one in `scratch`, with the cache."""
    photos = list(map(Path, photos_under(Path(folder).resolve())))
    if not 0 < len(photos) < count:
        return folder
    for number in range(count):
        photo = photos[number % len(photos)]
        link = scratch / "photos" / photo.parent.name / f"{number}{photo.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(photo)
    os.environ["INPUT_PIPELINE_CACHE"] = str(scratch / "cache")
    return str(scratch / "photos")
