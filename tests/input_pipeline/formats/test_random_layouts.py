"""A layout that is drawn at random gives its truth or is refused. With its templates, it gives its truth.

INPUT_PIPELINE_CASES sets how many are drawn.
"""

import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.formats.load import OpenDataset
from tests.helpers import random_images, write_files
from tests.photos import encoded, with_palette

SPLITS = [
    {},
    {"train": "train", "test": "test"},
    {"train": "Training", "validation": "val"},
    {"train": "train", "validation": "valid", "test": "testing"},
    {"train": "train_set", "test": "test_set"},
]
CLASSES = [[], ["cat", "dog"], ["0", "1", "10"], ["benign", "in situ", "été"], ["c0", "c1"]]
ROLES = [("images", "masks"), ("img", "gt"), ("scans", "outlines"), ("input", "target"), ("rgb", "labels")]
KINDS = {"jpg": "JPEG", "JPG": "JPEG", "png": "PNG", "bmp": "BMP", "tif": "TIFF"}


def draw(rng):
    """Returns the files, `load`'s arguments, and each split's images with their classes and masks."""
    splits, classes, suffix = rng.choice(SPLITS), rng.choice(CLASSES), rng.choice(list(KINDS))
    split_form = rng.choice(["folder", "folder", "name", "lists"]) if splits else None
    label_form = rng.choice(["folder", "folder", "table", "name"]) if classes else None
    mask_form = rng.choice([None, None, "folder", "folder", "suffix", "prefix", "extension"])
    mask_form = "suffix" if mask_form == "extension" and suffix == "png" else mask_form
    if label_form == "table":
        mask_form, split_form = None, "column" if split_form in ("lists", "name") else split_form
    image_folder, mask_folder = rng.choice(ROLES)
    folders = ["{split}"] * (split_form == "folder") + ["{label}"] * (label_form == "folder")
    folders += ["ROLE"] * (mask_form == "folder")
    rng.shuffle(folders)
    start = "".join(f"{name}/" for name in ["download"] * rng.randrange(2) + folders)
    stem = "{split}-" * (split_form == "name") + "{label}." * (label_form == "name") + "{name}"
    mask_stem = {"suffix": stem + rng.choice(["_mask", "_m", "-seg"]), "prefix": f"mask_{stem}"}
    templates = {"image": f"{start.replace('ROLE', image_folder)}{stem}.{suffix}"}
    if mask_form:
        templates["segmentation"] = (
            f"{start.replace('ROLE', mask_folder)}{mask_stem.get(mask_form, stem)}.png"
        )
    repeats_names = split_form in (None, "folder") and label_form in (None, "folder") and rng.random() < 0.5
    values, save = rng.choice([([0, 1, 2], None), ([0, 255], None), ([0, 1, 2], with_palette)])
    files, truth, numbers = {"README.md": b""}, {}, itertools.count()
    for (split, own), label in itertools.product((splits or {"train": ""}).items(), classes or [None]):
        for n in range(rng.randint(2, 3)):
            seed = next(numbers)
            paths = {
                k: v.format(split=own, label=label, name=n if repeats_names else f"im{seed}")
                for k, v in templates.items()
            }
            files[paths["image"]] = encoded(random_images(1, (12, 12, 3), seed)[0], KINDS[suffix])
            mask = np.random.RandomState(seed).randint(len(values), size=(3, 3)).repeat(4, 0).repeat(4, 1)
            mask[0, :3] = 0, 1, len(values) - 1
            if mask_form:
                pixels = np.uint8(values)[mask]
                files[paths["segmentation"]] = save(pixels) if save else encoded(pixels, "PNG")
            truth.setdefault(split, {})[paths["image"]] = label, mask.tolist() if mask_form else None
    arguments = {"files": templates}
    if split_form == "lists":
        arguments["splits"] = {split: f"lists/{own}.txt" for split, own in splits.items()}
        files |= {arguments["splits"][split]: "\n".join(own).encode() for split, own in truth.items()}
    if label_form == "table":
        rows = [("image", "label", "split")] + [
            (k, v[0], splits.get(s)) for s in truth for k, v in truth[s].items()
        ]
        width = 3 if split_form == "column" else 2
        files["labels.csv"], arguments = "".join(",".join(row[:width]) + "\n" for row in rows).encode(), None
    return files, arguments, truth, label_form == "name"


def loaded(root, path, **arguments):
    dataset, found = OpenDataset(path, **arguments), {}
    for split in dataset.splits:
        source = dataset.load(split)
        for file, example in zip(source.paths(slice(None)), source, strict=True):
            label = source.info.class_names[example["label"]] if "label" in example else None
            mask = example["segmentation"].tolist() if "segmentation" in example else None
            found.setdefault(split, {})[Path(file).relative_to(root).as_posix()] = label, mask
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("INPUT_PIPELINE_CASES", 30))))
def test_a_random_layout(tmp_path, seed, record_property):
    files, arguments, truth, has_labels_in_names = draw(random.Random(seed))
    write_files(root := tmp_path / "set", files)
    assert (loaded(root, root, **arguments) if arguments else loaded(root, root / "labels.csv")) == truth
    if has_labels_in_names:  # Nothing shows that part of a name is a label, so such images have none.
        truth = {split: {k: (None, mask) for k, (_, mask) in own.items()} for split, own in truth.items()}
    try:
        found = loaded(root, root)
    except ip.DataError as error:
        record_property("outcome", "refused")
        assert "ip.load(" in str(error)
    else:
        record_property("outcome", "right")
        assert found == truth
