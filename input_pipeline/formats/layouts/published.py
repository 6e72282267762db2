"""These published layouts load with no arguments, even inside wrapper folders.

| Layout | Fields | Splits |
|---|---|---|
| Pascal VOC | `segmentation` if it has `ImageSets/Segmentation`, or else boxes | From `ImageSets` |
| Cityscapes | `segmentation`, from the `labelIds` files; none in `test` | From the folders |
| ADE20K scene parsing | `segmentation` | From the folders |
| CUB-200, Food-101 | `label` | From their text files |
| Tiny ImageNet, ImageNet from Kaggle | `label` | From the folders |
| Oxford Pets | `label` is the breed, and `segmentation` the trimap | `trainval.txt` is `train` |
| Roboflow classification | A multi-hot `label`, from `_classes.csv` | From the folders |
| Roboflow segmentation | `segmentation`, with its class names | From the folders |
| img2dataset folders, tars or Parquet | `caption`, and the keys of its metadata | |
| StyleGAN zips | `label`, from `dataset.json` | |
| Images beside masks | `segmentation` | From the folders above or inside |
| YOLO, or XML files beside images | Boxes | From the folders, or YOLO's YAML file |

In Pascal VOC and Oxford Pets, the images that no split names form the split `unassigned`.
"""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from input_pipeline.formats.layouts.layout import THE_REST, Layout, Lines, Reader
from input_pipeline.formats.leftovers import are_boxes
from input_pipeline.formats.listing import Listing, composed, folder_of, stem_of, suffix_of
from input_pipeline.formats.split_names import UNASSIGNED, split_names_among
from input_pipeline.formats.templates import Template, any_of, escaped

BESIDE_MASKS = "images beside masks"  # The name of the general layouts for segmentation.
YOLO = "YOLO's text files"

_MASK_WORDS = ("mask", "seg", "label", "labels", "segmentation", "gt", "l")
_IMAGES = "{images,image,imgs,img,img_dir,JPEGImages}"
_MASKS = "{masks,mask,segmentations,segmentation,SegmentationClass,labels,label,annotations,ann_dir}"
_KAGGLE = "{,ILSVRC/}Data/CLS-LOC"
_VOC_UNUSED = [
    "Annotations/**",
    "ImageSets/**",
    "SegmentationObject/**",
    "SegmentationClass*/**",
    "label*.txt",
]
_OPTIONAL_FIELDS = ("caption", "boxes")
_FILES_PER_FOLDER = 8
_MAX_FOLDERS = 2000


def _voc_splits(task: str) -> dict[str, Sequence[str]]:
    names = {"train": "train", "validation": "val", "trainval": "trainval", "test": "test"}
    lists = {split: [f"ImageSets/{task}/{name}.txt"] for split, name in names.items()}
    return {**lists, UNASSIGNED: [THE_REST]}


def _cub_split(wanted_flag: str) -> Reader:
    """Returns the reader of a split of CUB-200, whose list flags train with 1 and test with 0."""

    def read(flags: str, names: str) -> Lines:
        paths = dict(line.split(maxsplit=1) for line in names.splitlines() if line)
        rows = map(str.split, flags.strip().splitlines())
        return [(paths[key], None) for key, flag in rows if flag == wanted_flag]

    return Reader(["train_test_split.txt", "images.txt"], read)


def _first_two_columns(text: str) -> Lines:
    return [(cells[0], cells[1]) for cells in map(str.split, text.splitlines()) if cells]


def _stylegan_labels(text: str) -> Lines:
    return [(name, label) for name, label in json.loads(text)["labels"] or ()]


def _roboflow_classes(text: str) -> list[str]:
    rows = (line.split(",", 1) for line in text.splitlines()[1:] if line)
    names = {int(value): name.strip() for value, name in rows}
    return [names.get(value, str(value)) for value in range(max(names) + 1)]


def _mask_templates(folder: str) -> list[str]:
    """Returns the templates of a mask that has its image's name, with or without a word such as "mask"."""
    after = ",".join(f"{mark}{word}" for word in _MASK_WORDS for mark in "_-. ")
    before = ",".join(f"{word}{mark}" for word in _MASK_WORDS[:3] for mark in "_- ")
    names = ["{name}.*", "{name}.npy", "{name}{" + after + "}.*", "{" + before + "}{name}.*"]
    return [f"{folder}/{subfolders}{name}" for subfolders in ("**/", "") for name in names]


def _box_layouts(name: str, folder: str, suffix: str) -> Iterator[Layout]:
    """Yields the layouts of a file of boxes for each image, in a folder beside the images' or among them."""
    for place in ("{}/{{split}}/**/", "{{split}}/{}/**/", "{}/**/"):
        images, boxes = (place.format(each) + "{name}." for each in (_IMAGES, folder))
        yield Layout(name, {"image": [f"{images}*"], "boxes": [boxes + suffix]}, unused=[boxes + suffix])
    for place in ("{split}/{name}.", "{name}."):
        yield Layout(name, {"image": [f"{place}*"], "boxes": [place + suffix]})


# Each layout is data, written with the same templates and split lists that `load` takes. The first layout
# that fits a folder is used.
LAYOUTS = (
    Layout(
        "Pascal VOC's segmentation",
        {"image": ["JPEGImages/{name}.*"], "segmentation": ["SegmentationClass/{name}.*"]},
        _voc_splits("Segmentation"),
        required=["ImageSets/Segmentation/*.txt"],
        unused=_VOC_UNUSED,
    ),
    Layout(
        "Pascal VOC",
        {"image": ["JPEGImages/{name}.*"], "boxes": ["Annotations/{name}.xml"]},
        _voc_splits("Main"),
        required=["ImageSets/Main/*.txt"],
        unused=_VOC_UNUSED,
    ),
    Layout(
        "Cityscapes",
        {
            "image": ["leftImg8bit/{split}/{city}/{name}_leftImg8bit.png"],
            "segmentation": ["gtFine/{split}/{city}/{name}_gtFine_labelIds.png"],
        },
        unused=["gtFine/**", "gtCoarse/**"],
        mask_classes=34,
        unlabelled=["test"],
    ),
    Layout(
        "ADE20K",
        {"image": ["images/{split}/{name}.jpg"], "segmentation": ["annotations/{split}/{name}.png"]},
        required=["images/*/ADE_*.jpg"],
        unused=["objectInfo150.*", "sceneCategories.txt", "annotations_instance/**"],
        mask_classes=151,
    ),
    Layout(
        "CUB-200",
        {"image": ["images/{label}/*"]},
        {"train": _cub_split("1"), "test": _cub_split("0")},
        required=["train_test_split.txt", "images.txt"],
        unused=["*.txt", "attributes/**", "parts/**"],
    ),
    Layout(
        "Food-101",
        {"image": ["images/{label}/*"]},
        {"train": ["meta/train.txt"], "test": ["meta/test.txt"]},
        required=["meta/train.txt", "meta/test.txt"],
        unused=["meta/{train,test}.json", "meta/{classes,labels}.txt"],
    ),
    Layout(
        "Oxford Pets",
        {"image": ["images/{label}_{n}.jpg"], "segmentation": ["annotations/trimaps/{label}_{n}.png"]},
        {"train": ["annotations/trainval.txt"], "test": ["annotations/test.txt"], UNASSIGNED: [THE_REST]},
        required=["annotations/trainval.txt"],
        unused=["annotations/**", "images/*.mat"],
    ),
    Layout(
        "Tiny ImageNet",
        {"image": ["{split}/{label}/images/*", "{split}/**/*"]},
        required=["val/val_annotations.txt"],
        unused=["train/*/*_boxes.txt", "wnids.txt", "words.txt"],
        labels=Reader(["val/val_annotations.txt"], _first_two_columns),
    ),
    Layout(
        "ImageNet from Kaggle",
        {"image": [_KAGGLE + "/{split}/{label}/*", _KAGGLE + "/{split}/*"]},
        unused=["{,ILSVRC/}{Annotations,ImageSets}/**", "LOC_*"],
    ),
    Layout(
        "Roboflow's masks",
        {"image": ["{split}/{name}.jpg"], "segmentation": ["{split}/{name}_mask.png"]},
        required=["*/_classes.csv"],
        unused=["*/_classes.csv"],
        mask_classes=Reader(["*/_classes.csv"], _roboflow_classes),
    ),
    Layout(
        "img2dataset's folders",
        {"image": ["{shard}/{name}.*"], "caption": ["{shard}/{name}.txt"], "notes": ["{shard}/{name}.json"]},
        required=["*_stats.json", "*/*.json"],
        unused=["*.parquet", "*_stats.json"],
    ),
    Layout(
        "StyleGAN's images",
        {"image": ["**/*"]},
        required=["dataset.json", "?????/img????????.*"],
        labels=Reader(["dataset.json"], _stylegan_labels),
    ),
    Layout(
        BESIDE_MASKS,
        {"image": [_IMAGES + "/{split}/**/{name}.*"], "segmentation": _mask_templates(_MASKS + "/{split}")},
    ),
    Layout(
        BESIDE_MASKS,
        {"image": [_IMAGES + "/{split}/**/{name}.*"], "segmentation": _mask_templates(_MASKS)},
    ),
    Layout(
        BESIDE_MASKS,
        {
            "image": ["{split}/" + _IMAGES + "/**/{name}.*", "{split}/{name}.*"],
            "segmentation": _mask_templates("{split}/" + _MASKS),
        },
    ),
    Layout(BESIDE_MASKS, {"image": [_IMAGES + "/**/{name}.*"], "segmentation": _mask_templates(_MASKS)}),
    *_box_layouts("XML files of boxes", "{Annotations,annotation,labels,xmls,xml}", "xml"),
    *_box_layouts(YOLO, "labels", "txt"),
)


def candidates(listing: Listing, *, prefers_boxes: bool = False) -> Iterator[Layout]:
    """Yields the layouts that a sample of the folder's files fits, at the top or inside wrapper folders."""
    layouts = sorted(LAYOUTS, key=lambda layout: prefers_boxes and "boxes" not in layout.files)
    common_folders = Path(os.path.commonpath(listing.folders)).parts
    wrappers = ["", *itertools.accumulate(f"{name}/" for name in common_folders)]
    sample = _sample_files(listing)
    files_inside = {
        wrapper: [composed(file.removeprefix(wrapper)) for file in sample if file.startswith(wrapper)]
        for wrapper in wrappers
    }
    for layout, wrapper in itertools.product(layouts, wrappers):
        if _fits(layout, files_inside[wrapper]) and _has_its_boxes(layout, escaped(wrapper), listing):
            yield dataclasses.replace(layout, prefix=escaped(wrapper))


def _fits(layout: Layout, files: Sequence[str]) -> bool:
    """Returns whether the files include all that a layout requires, and its {split} matches a real split."""

    def matches(templates: Sequence[str]) -> Iterator[dict[str, str]]:
        for template in map(Template, templates):
            yield from (match.groupdict() for match in map(template.match, files) if match)

    required: list[Sequence[str]] = [[template] for template in layout.required]
    optional = _OPTIONAL_FIELDS if layout.required else ()
    required += [templates for field, templates in layout.files.items() if field not in optional]
    if not all(next(matches(templates), None) for templates in required):
        return False
    splits = {values["split"] for values in matches(layout.files["image"][:1]) if "split" in values}
    return not splits or bool(split_names_among(splits))


def _has_its_boxes(layout: Layout, prefix: str, listing: Listing) -> bool:
    """Returns False for a layout that only its files of boxes mark, unless some images have such files."""
    if layout.required or "boxes" not in layout.files:
        return True
    matching = filter(any_of(prefix + text for text in layout.files["boxes"]), listing.others)
    files = [file for file in matching if stem_of(file).casefold() in listing.stems]
    return any(listing.start_of(file, 64).strip() for file in files) and are_boxes(listing, files)


def _sample_files(listing: Listing) -> list[str]:
    """Returns a few files with each suffix from each folder, so that many layouts can be tried quickly."""
    groups = collections.defaultdict(list)
    for file in (*listing.photos, *listing.others):
        groups[folder_of(file), suffix_of(file)].append(file)
    by_depth = sorted(groups.values(), key=lambda files: files[0].count("/"))
    chosen = by_depth[:_MAX_FOLDERS] + by_depth[_MAX_FOLDERS :: 1 + len(by_depth) // _MAX_FOLDERS]
    metadata = {file for file in listing.others if file.count("/") < 4 and len(listing.others) < _MAX_FOLDERS}
    return [*metadata, *(file for files in chosen for file in files[:_FILES_PER_FOLDER] + files[-1:])]
