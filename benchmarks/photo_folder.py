"""A large folder of photos, made of links to a few. A store holds each link's bytes apart."""

import os
from pathlib import Path

from input_pipeline.formats.listing import files_under, is_photo

_LEAST_PHOTOS = 10_000  # far more than a processor's cache holds, even when stored small


def enlarged(folder: str, scratch: Path, count: int = _LEAST_PHOTOS) -> str:
    """`folder` if it has enough photos. Otherwise one in `scratch`, where stores then go too."""
    photos = sorted(map(Path, filter(is_photo, files_under(Path(folder).resolve()))))
    if not 0 < len(photos) < count:
        return folder
    for number in range(count):
        photo = photos[number % len(photos)]
        link = scratch / "photos" / photo.parent.name / f"{number}{photo.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)
    os.environ["INPUT_PIPELINE_CACHE"] = str(scratch / "cache")
    return str(scratch / "photos")
