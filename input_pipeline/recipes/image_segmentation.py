"""Semantic segmentation: a class for each pixel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Sharding

from input_pipeline.images.masks import check_class_numbers
from input_pipeline.images.photo import PHOTO, runs_of, unstacked
from input_pipeline.io.files import StrPath
from input_pipeline.io.resources import ranges
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, normalizing
from input_pipeline.recipes.splits import Data, split_sources
from input_pipeline.schema import UNLABELLED, DataError, LabelMapField, whole_number
from input_pipeline.sources.roles import SEGMENTATION
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.geometry import center_crop, random_crop, random_flip, random_scale, resize

_MAPS_PER_READ = 64


class SegmentationRecipe(Recipe):
    """Also has the label map's `field`, and `pixel_counts`: each class's pixels in the train split."""

    field: str
    pixel_counts: np.ndarray


def segmentation(
    name: Data,
    *,
    crop_size: int = 512,
    scale: tuple[float, float] = (0.5, 2.0),
    short_side: int | None = None,
    augment: Transform | None = None,
    batch_size: int = 16,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> SegmentationRecipe:
    """Batches of "image", float32 on -1 to 1, and the label map "segmentation", in which 255 is unlabelled.

    Training scales, flips, pads and crops. Evaluation has whole images, padded to the largest, so it
    counts every pixel once. `info.num_classes` and `info.class_names` are the label maps'.

    Args:
        name: A folder with images/ and masks/; or sources, as for `classification`.
        crop_size: The side of a training crop; or the images' usual short side, if that is less.
        scale: The range of factors by which training resizes.
        short_side: If the images' usual short side is longer, all are first brought to this one.
        augment: Follows the crop in training, such as `color_jitter(...)`.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: As for `classification`.
    """
    sources = split_sources(name, splits, data_dir=data_dir)
    info = sources["train"].info
    maps = [name for name, role in info.kinds.items() if role is LabelMapField]
    if len(maps) != 1 and SEGMENTATION not in maps:
        raise ValueError(
            f"This recipe needs label maps in one field, but {info.name} has {', '.join(maps) or 'none'}. "
            "Load a folder that holds folders named images and masks, the latter of PNGs; or name the "
            "masks' column: roles={'COLUMN': 'label_map'}, or in a config, mask=COLUMN."
        )
    field = SEGMENTATION if SEGMENTATION in maps else maps[0]
    surveys = {split: _survey(source, field) for split, source in sources.items()}
    sizes = np.concatenate([each for each, _ in surveys.values()])
    usual = int(np.median(surveys["train"][0].min(axis=1)))
    short_side = (
        short_side
        if short_side is not None and whole_number("short_side", short_side, least=1) < usual
        else None
    )
    framing = [resize(short_side=short_side, antialias=True)] if short_side else []
    sizes = sizes * short_side // sizes.min(axis=1, keepdims=True) if short_side else sizes
    padding = (
        [center_crop(tuple(sizes.max(axis=0).tolist()), pad_if_needed=True)]
        if np.ptp(sizes, axis=0).any()
        else []
    )
    geometry = chain(
        random_scale(*scale, short_side=short_side, antialias=bool(short_side)),
        random_flip(),
        random_crop(
            min(whole_number("crop_size", crop_size, least=1), short_side or usual), pad_if_needed=True
        ),
    )
    names = info.label_names.get(field) or (None if "label" in info.fields else info.class_names)
    count = _count_classes([counts for _, counts in surveys.values()], len(names or ()), info.name)
    train_transform, scaling = normalizing(chain(geometry, augment or chain()))
    recipe = SegmentationRecipe(
        sources,
        info=dataclasses.replace(info, num_classes=count, label_names={"label": names} if names else {}),
        train_transform=train_transform,
        eval_transform=chain(*framing, *padding, scaling),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
    surveys["train"][1][UNLABELLED] = 0
    recipe.field, recipe.pixel_counts = field, surveys["train"][1][:count]
    return recipe


def _survey(source: Source, field: str) -> tuple[np.ndarray, np.ndarray]:
    """Each label map's height and width, and how many pixels hold each label."""
    sizes, counts = list[Any](), np.zeros(2**16, np.int64)
    for ids in ranges(len(source), source.rows_at_once(_MAPS_PER_READ)):
        if (maps := source.read(np.asarray(ids), [field])[field]).dtype == PHOTO:
            lengths, labels = np.concatenate(list(map(runs_of, unstacked(maps)))).T
            sizes += zip(maps["height"], maps["width"], strict=True)
        elif maps.shape[3:] in ((), (1,)) and maps.max() < len(counts):
            lengths, labels = None, maps[maps >= 0]
            sizes += [maps.shape[1:3]] * len(maps)
        else:
            raise ValueError(f"This recipe takes one label for each pixel, below {len(counts):,}.")
        counts += np.bincount(labels, lengths, len(counts)).astype(np.int64)
    return np.array(sizes, np.int64), counts


def _count_classes(counts: list[np.ndarray], named: int, name: str) -> int:
    total = np.sum(counts, axis=0)
    if not named:
        check_class_numbers(total)
    found = np.setdiff1d(np.flatnonzero(total), [UNLABELLED])
    if named and found.max(initial=0) >= named:
        raise DataError(f"{name}'s masks hold {found.max()}, but class_names has {named}. Name every class.")
    if not named and found.max(initial=0) < 1:
        raise DataError(
            f"{name}'s masks hold one class at most, as 255 means unlabelled. Number the classes "
            "from 0: for black and white, save mask // 255."
        )
    return named or int(found.max()) + 1
