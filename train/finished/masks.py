"""A segmenter's answer at an image's own size, and as a PNG file that loads again as a mask."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import input_pipeline as ip
from input_pipeline.support import class_colours
from train.finished.predictor import Predictor
from train.records import workdir


def segmented(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """The image is scaled and padded as in evaluation, but shrunk where that would crop it."""
    frame, size, rows = predictor.frame, np.array(image.shape[:2]), predictor.rows_for(1)
    room, resize = (
        np.array(frame.shape[:2]),
        next((x for x in frame.steps.steps if isinstance(x, ip.resize)), None),
    )
    if resize and resize.short_side:
        size = size * resize.short_side // size.min()
    size = (
        room if resize and resize.size else np.maximum(size * min(*(room / size), 1), 1).round().astype(int)
    )
    sized = frame._replace(shape=(int(size[0]), int(size[1]), frame.shape[2]), steps=ip.chain())
    ((places, images),), after = sized.of_inputs([image], rows, skip_bad_files=False), (room - size) // 2
    before = room - size - after
    padded = np.pad(images, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    ((_, (labels,)),) = predictor.answers([(places, padded)], rows)
    down, across = (
        ((start + (np.arange(own) + 0.5) * shown / own) * answered / whole).astype(int)
        for start, own, shown, answered, whole in zip(
            before, image.shape, size, labels.shape, room, strict=False
        )
    )
    return labels[down][:, across]


def of_inputs(
    predictor: Predictor, inputs: Sequence[Any], *, skip_bad_files: bool
) -> list[np.ndarray | None]:
    """None for a file that was skipped."""
    if not all(isinstance(each, str | os.PathLike) for each in inputs):
        photos = (ip.as_source([{"image": x}])[0]["image"] for x in map(predictor.frame.upright, inputs))
        return [segmented(predictor, photo) for photo in photos]
    with predictor.frame.files(inputs, skip_bad_files=skip_bad_files) as source:
        found = (segmented(predictor, source[row]["image"]) for row in range(len(source)))
        return [None if place in source.info.skipped else next(found) for place in range(len(inputs))]


def files_for(paths: Sequence[str], inputs: Path, folder: Path) -> dict[str, Path]:
    """Each photo's place under `inputs`, as a PNG. Where two differ only by their endings, those stay."""
    root = (inputs if inputs.is_dir() else inputs.parent).absolute()
    places = {path: Path(path).absolute().relative_to(root) for path in paths}
    uses = collections.Counter(place.with_suffix("") for place in places.values())
    stems = {path: x if uses[x.with_suffix("")] > 1 else x.with_suffix("") for path, x in places.items()}
    return {path: folder / f"{stem}.png" for path, stem in stems.items()}


def write(file: Path, labels: np.ndarray) -> None:
    """Its values are the class numbers, and a palette colours them."""
    has_palette = labels.max() < len(colours := class_colours())
    image = Image.fromarray(labels.astype(np.uint8 if has_palette else np.uint16))
    if has_palette:
        image.putpalette(colours.tobytes())
    workdir.write_picture(file, image)
