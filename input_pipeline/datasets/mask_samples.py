"""What a sample of a data set's masks says of how they were saved."""

import collections
import contextlib
import logging
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from input_pipeline.base.schema import UNLABELLED
from input_pipeline.datasets.partners import labels_of
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions

_LOOKED_AT = 32  # in each split

_log = logging.getLogger(__name__)


def study(splits: Iterable[Sequence[str]], options: PhotoOptions) -> bool:
    """Whether they hold only 0 and 255, which can only mean two classes. It warns of masks that disagree."""
    held, colours = list[set[int]](), collections.defaultdict[int, set[tuple[int, ...]]](set)
    for path in (path for masks in splits for path in masks[:: 1 + len(masks) // _LOOKED_AT]):
        # A bad file is reported when it is stored.
        with contextlib.suppress(OSError, ValueError):
            held.append(set(np.unique(labels_of(PhotoFile.at(path), options)).tolist()))
            with Image.open(path) as image:
                palette = image.getpalette()
            for label in held[-1] if palette else ():
                colours[label].add(tuple((palette or [])[3 * label : 3 * label + 3]))
    if unlike := [label for label, own in colours.items() if len(own) > 1]:
        message = "Class %d has several colours in the masks' palettes. Save them all with one palette."
        _log.warning(message, min(unlike))
    values = set[int]().union(*held)
    if values == {0, 1, UNLABELLED} and not any({1, UNLABELLED} <= each for each in held):
        _log.warning("Some masks hold 1 and others 255, which means unlabelled. For one class, make both 1.")
    if is_black_and_white := values == {0, UNLABELLED}:
        _log.warning("The masks hold only 0 and 255, so 255 is taken for class 1, and not for unlabelled.")
    return is_black_and_white
