"""The published layouts that load with no arguments. Each is data, in the terms that `load` takes."""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.formats.layouts.layout import THE_REST, Layout, Lines, Reader
from input_pipeline.formats.listing import Listing, composed, folder_of, suffix_of
from input_pipeline.formats.split_names import UNASSIGNED, among_siblings
from input_pipeline.formats.templates import Template, escaped

_FILES_PER_FOLDER, _MOST_FOLDERS = 8, 2000


def _cub(flag: str) -> Reader:
    def read(flags: str, names: str) -> Lines:
        paths = dict(line.split(maxsplit=1) for line in names.splitlines() if line)
        return [(paths[key], None) for key, own in map(str.split, flags.strip().splitlines()) if own == flag]

    return Reader(["train_test_split.txt", "images.txt"], read)


def _first_two_columns(text: str) -> Lines:
    return [(cells[0], cells[1]) for cells in map(str.split, text.splitlines()) if cells]


def _stylegan_labels(text: str) -> Lines:
    return [(name, label) for name, label in json.loads(text)["labels"] or ()]


def _roboflow_classes(text: str) -> list[str]:
    names = {
        int(value): name.strip() for value, name in (x.split(",", 1) for x in text.splitlines()[1:] if x)
    }
    return [names.get(value, str(value)) for value in range(max(names) + 1)]


def _voc_splits(task: str) -> dict[str, Sequence[str]]:
    names = {"train": "train", "validation": "val", "trainval": "trainval", "test": "test"}
    return {split: [f"ImageSets/{task}/{name}.txt"] for split, name in names.items()} | {
        UNASSIGNED: [THE_REST]
    }


def _masks(folder: str) -> list[str]:
    """Returns the templates of a mask that has its image's name, with or without a word such as "mask"."""
    after = ",".join(f"{mark}{word}" for word in _MASK_WORDS for mark in "_-. ")
    before = ",".join(f"{word}{mark}" for word in _MASK_WORDS[:3] for mark in "_- ")
    names = ["{name}.*", "{name}.npy", f"{{name}}{{{after}}}.*", f"{{{before}}}{{name}}.*"]
    return [f"{folder}/{between}{name}" for between in ("**/", "") for name in names]


BESIDE_MASKS = "images beside masks"
_MASK_WORDS = ("mask", "seg", "label", "labels", "segmentation", "gt", "l")
_IMAGES = "{images,image,imgs,img,img_dir,JPEGImages}"
_MASKS = "{masks,mask,segmentations,segmentation,SegmentationClass,labels,label,annotations,ann_dir}"
_VOC_UNREAD = [
    "Annotations/**",
    "ImageSets/**",
    "SegmentationObject/**",
    "SegmentationClass*/**",
    "label*.txt",
]
_KAGGLE = "{,ILSVRC/}Data/CLS-LOC"

# The first that fits is used.
LAYOUTS = (
    Layout(
        "Pascal VOC's segmentation",
        {"image": ["JPEGImages/{name}.*"], "segmentation": ["SegmentationClass/{name}.*"]},
        _voc_splits("Segmentation"),
        needs=["ImageSets/Segmentation/*.txt"],
        unread=_VOC_UNREAD,
    ),
    Layout(
        "Pascal VOC",
        {"image": ["JPEGImages/*"]},
        _voc_splits("Main"),
        needs=["ImageSets/Main/*.txt"],
        unread=["Annotations/**", "ImageSets/**", "label*.txt"],
    ),
    Layout(
        "Cityscapes",
        {
            "image": ["leftImg8bit/{split}/{city}/{name}_leftImg8bit.png"],
            "segmentation": ["gtFine/{split}/{city}/{name}_gtFine_labelIds.png"],
        },
        unread=["gtFine/**", "gtCoarse/**"],
        mask_classes=34,
        unlabelled=["test"],
    ),
    Layout(
        "ADE20K",
        {"image": ["images/{split}/{name}.jpg"], "segmentation": ["annotations/{split}/{name}.png"]},
        needs=["images/*/ADE_*.jpg"],
        unread=["objectInfo150.*", "sceneCategories.txt", "annotations_instance/**"],
        mask_classes=151,
    ),
    Layout(
        "CUB-200",
        {"image": ["images/{label}/*"]},
        {"train": _cub("1"), "test": _cub("0")},
        needs=["train_test_split.txt", "images.txt"],
        unread=["*.txt", "attributes/**", "parts/**"],
    ),
    Layout(
        "Food-101",
        {"image": ["images/{label}/*"]},
        {"train": ["meta/train.txt"], "test": ["meta/test.txt"]},
        needs=["meta/train.txt", "meta/test.txt"],
        unread=["meta/{train,test}.json", "meta/{classes,labels}.txt"],
    ),
    Layout(
        "Oxford Pets",
        {"image": ["images/{label}_{n}.jpg"], "segmentation": ["annotations/trimaps/{label}_{n}.png"]},
        {"train": ["annotations/trainval.txt"], "test": ["annotations/test.txt"], UNASSIGNED: [THE_REST]},
        needs=["annotations/trainval.txt"],
        unread=["annotations/**", "images/*.mat"],
    ),
    Layout(
        "Tiny ImageNet",
        {"image": ["{split}/{label}/images/*", "{split}/**/*"]},
        needs=["val/val_annotations.txt"],
        unread=["train/*/*_boxes.txt", "wnids.txt", "words.txt"],
        labels=Reader(["val/val_annotations.txt"], _first_two_columns),
    ),
    Layout(
        "ImageNet from Kaggle",
        {"image": [_KAGGLE + "/{split}/{label}/*", _KAGGLE + "/{split}/*"]},
        unread=["{,ILSVRC/}{Annotations,ImageSets}/**", "LOC_*"],
    ),
    Layout(
        "Roboflow's masks",
        {"image": ["{split}/{name}.jpg"], "segmentation": ["{split}/{name}_mask.png"]},
        needs=["*/_classes.csv"],
        unread=["*/_classes.csv"],
        mask_classes=Reader(["*/_classes.csv"], _roboflow_classes),
    ),
    Layout(
        "img2dataset's folders",
        {"image": ["{shard}/{name}.*"], "caption": ["{shard}/{name}.txt"], "notes": ["{shard}/{name}.json"]},
        needs=["*_stats.json", "*/*.json"],
        unread=["*.parquet", "*_stats.json"],
    ),
    Layout(
        "StyleGAN's images",
        {"image": ["**/*"]},
        needs=["dataset.json", "?????/img????????.*"],
        labels=Reader(["dataset.json"], _stylegan_labels),
    ),
    Layout(
        BESIDE_MASKS,
        {"image": [_IMAGES + "/{split}/**/{name}.*"], "segmentation": _masks(_MASKS + "/{split}")},
    ),
    Layout(
        BESIDE_MASKS,
        {"image": [_IMAGES + "/{split}/**/{name}.*"], "segmentation": _masks(_MASKS)},
    ),
    Layout(
        BESIDE_MASKS,
        {
            "image": ["{split}/" + _IMAGES + "/**/{name}.*", "{split}/{name}.*"],
            "segmentation": _masks("{split}/" + _MASKS),
        },
    ),
    Layout(BESIDE_MASKS, {"image": [_IMAGES + "/**/{name}.*"], "segmentation": _masks(_MASKS)}),
)
_OPTIONAL_FIELDS = ("caption",)


def candidates(listing: Listing) -> Iterator[Layout]:
    """Yields the layouts whose kinds of files are there, at the top or inside wrapper folders."""
    folders = os.path.commonpath(listing.folders)
    wrappers = ["", *itertools.accumulate(f"{name}/" for name in Path(folders).parts)]
    sample = _sample(listing)
    inside = {x: [composed(file[len(x) :]) for file in sample if file.startswith(x)] for x in wrappers}
    for layout, wrapper in itertools.product(LAYOUTS, wrappers):
        if _fits(layout, inside[wrapper]):
            yield dataclasses.replace(layout, prefix=escaped(wrapper))


def _fits(layout: Layout, files: Sequence[str]) -> bool:
    def matches(texts: Sequence[str]) -> Iterator[dict[str, str]]:
        for template in map(Template, texts):
            yield from (found.groupdict() for file in files if (found := template.match(file)))

    fields = [texts for field, texts in layout.files.items() if field not in _OPTIONAL_FIELDS]
    if not all(next(matches(texts), None) for texts in [*([text] for text in layout.needs), *fields]):
        return False
    splits = {found["split"] for found in matches(layout.files["image"][:1]) if "split" in found}
    return not splits or bool(among_siblings(splits))


def _sample(listing: Listing) -> list[str]:
    """Returns a few files of each kind from each folder, so that many layouts can be tried quickly."""
    groups = collections.defaultdict(list)
    for file in (*listing.photos, *listing.others):
        groups[folder_of(file), suffix_of(file)].append(file)
    ordered = sorted(groups.values(), key=lambda files: files[0].count("/"))
    chosen = ordered[:_MOST_FOLDERS] + ordered[_MOST_FOLDERS :: 1 + len(ordered) // _MOST_FOLDERS]
    notes = {file for file in listing.others if file.count("/") < 4 and len(listing.others) < _MOST_FOLDERS}
    return [*notes, *(file for files in chosen for file in files[:_FILES_PER_FOLDER] + files[-1:])]
