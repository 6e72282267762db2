"""A segmenter's answers as PNG files, which load again as masks."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from input_pipeline.support import class_colours
from train.records import workdir


def files_for(paths: Sequence[str], inputs: Path, folder: Path) -> dict[str, Path]:
    """Each photo's place under `inputs`, as a PNG. Where two differ only by their endings, those stay."""
    root = (inputs if inputs.is_dir() else inputs.parent).absolute()
    places = {path: Path(path).absolute().relative_to(root) for path in paths}
    uses = collections.Counter(place.with_suffix("") for place in places.values())
    stems = {path: x if uses[x.with_suffix("")] > 1 else x.with_suffix("") for path, x in places.items()}
    return {path: folder / f"{stem}.png" for path, stem in stems.items()}


def write(file: Path, labels: np.ndarray, size: Sequence[int]) -> None:
    """At the photo's height and width. Its values are the class numbers, and a palette colours them."""
    has_palette = labels.max() < len(colours := class_colours())
    image = Image.fromarray(labels.astype(np.uint8 if has_palette else np.uint16))
    if has_palette:
        image.putpalette(colours.tobytes())
    file.parent.mkdir(parents=True, exist_ok=True)
    workdir.write_picture(file, image.resize((size[1], size[0]), Image.Resampling.NEAREST))
