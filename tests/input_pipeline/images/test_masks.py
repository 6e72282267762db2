"""A mask's values become the right classes, or are refused with the palette that would settle them."""

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import load_as_advised, random_images, write_files
from tests.photos import encoded, with_palette

CLASSES = np.uint8([0, 1, 2, 0]).repeat(8)[None].repeat(32, axis=0)
HALVES, COLOURS = CLASSES % 2, np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])
ROLES = {"segmentation": "label_map"}


def folder_of(tmp_path, masks, **options):
    for n, mask in enumerate(masks):
        image = encoded(random_images(1, (32, 32, 3), n)[0], **options)
        mask = mask if isinstance(mask, bytes) else encoded(mask, "PNG")
        write_files(tmp_path / "set", {f"images/{n:03}.jpg": image, f"masks/{n:03}.png": mask})
    return tmp_path / "set"


def indexed(indices, colours):
    (image := Image.fromarray(indices)).putpalette(colours.tobytes())
    return encoded(image, "PNG")


def disc(radius):
    y, x = np.mgrid[:32, :32]
    return np.uint8((radius - np.hypot(y - 15.3, x - 16.6)).clip(0, 1) * 255)


@pytest.mark.parametrize("form", ["folder", "list", "files", "arrays", "object"])
def test_black_and_white_is_two_classes_however_it_is_loaded(tmp_path, form):
    masks, images = [0 * HALVES] * 40 + [255 * HALVES], random_images(41, (32, 32, 3))
    root = folder_of(tmp_path, masks)
    paths = [sorted((root / name).iterdir()) for name in ("images", "masks")]
    write_files(
        tmp_path,
        {"a.csv": "".join(f"{a},{b}\n" for a, b in [("image", "mask"), *zip(*paths, strict=True)]).encode()},
    )
    source = {
        "folder": lambda: ip.load(root),
        "list": lambda: ip.load(tmp_path / "a.csv", roles={"mask": "label_map"}),
        "files": lambda: ip.from_files(paths[0], fields={"segmentation": paths[1]}, roles=ROLES),
        "arrays": lambda: ip.from_arrays({"image": images, "segmentation": np.stack(masks)}, roles=ROLES),
        "object": lambda: ip.as_source(
            [{"image": x, "segmentation": y} for x, y in zip(images, masks, strict=True)], roles=ROLES
        ),
    }[form]()
    np.testing.assert_array_equal(source.column("segmentation").sum(axis=0), HALVES)


@pytest.mark.parametrize(
    ("masks", "choice", "expected"),
    [
        ([COLOURS[CLASSES]], "your own names", CLASSES),
        ([np.uint8([0, 128, 255])[CLASSES]], "your own names", CLASSES),
        ([np.uint8([0, 50, 100])[CLASSES]], "class numbers", 50 * CLASSES),
        ([np.uint16([0, 65535])[HALVES]], "your own names", HALVES),
        ([indexed(CLASSES, COLOURS), indexed(2 - CLASSES, COLOURS[::-1])], "your own names", CLASSES),
        ([encoded(255 * HALVES)], "black and white", HALVES),
        ([disc(9)], "nearer of the two", disc(9) > 127),
    ],
    ids=["colours", "gray levels", "sparse numbers", "16 bits", "palettes", "JPEG", "soft edges"],
)
def test_values_that_are_not_class_numbers_need_a_palette(tmp_path, masks, choice, expected):
    for mask in load_as_advised(folder_of(tmp_path, masks), choice).column("segmentation"):
        np.testing.assert_array_equal(mask, expected)


def test_a_palette_gives_the_order_the_names_and_the_unlabelled_colour(tmp_path):
    root, palette = (
        folder_of(tmp_path, [COLOURS[CLASSES]] * 2),
        {"weed": (255, 0, 0), "": 0, "crop": (0, 255, 0)},
    )
    source = ip.load(root, palette=palette)
    np.testing.assert_array_equal(source[0]["segmentation"], np.array([255, 1, 0])[CLASSES])
    assert ip.recipes.segmentation({"train": source}, batch_size=8).info.class_names == ["weed", "crop"]
    with pytest.raises(ip.DataError, match=r"000\.png: it holds \(255, 0, 0\), which is not in palette"):
        ip.load(root, palette={"soil": 0, "crop": (0, 255, 0)})
    examples = [{"image": COLOURS[CLASSES], "segmentation": COLOURS[CLASSES]}]
    found = ip.as_source(examples, roles=ROLES, palette=palette)[0]["segmentation"]
    np.testing.assert_array_equal(found, source[0]["segmentation"])


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (255 * HALVES, CLASSES, "other masks hold only 0 and 255"),
        (HALVES, 255 * HALVES, "255 where other masks hold 1"),
        (indexed(CLASSES, COLOURS), indexed(CLASSES, COLOURS[::-1]), "palette is not that of the other"),
    ],
)
def test_a_mask_outside_the_sample_that_contradicts_it_cannot_be_skipped(usual, odd, message):
    masks = [usual] * 32 + [odd] + [usual] * 33
    source = ip.as_source([{"image": COLOURS[CLASSES], "segmentation": x} for x in masks], roles=ROLES)
    with pytest.raises(ip.DataError, match=message):
        source[32]


def test_masks_that_mark_one_class_in_two_ways_are_refused(tmp_path):
    with pytest.raises(ip.DataError, match="Some masks hold 1 and others 255"):
        ip.load(folder_of(tmp_path, [HALVES, 255 * HALVES]))


def test_an_alpha_channel_and_a_palettes_indices_are_class_numbers(tmp_path):
    masks = [np.stack([0 * CLASSES, CLASSES], axis=-1), with_palette(CLASSES)]
    np.testing.assert_array_equal(ip.load(folder_of(tmp_path, masks))[:]["segmentation"], [CLASSES] * 2)


def test_a_recipe_refuses_arrays_of_gray_levels():
    arrays = {
        "image": random_images(2, (32, 32, 3)),
        "segmentation": np.uint8([0, 128, 255])[np.stack([CLASSES] * 2)],
    }
    with pytest.raises(ip.DataError, match="0, 128, 255"):
        ip.recipes.segmentation({"train": ip.from_arrays(arrays, roles=ROLES)})


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_exif_tag_that_turns_only_the_photo_needs_a_decision(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    root = folder_of(tmp_path, [CLASSES], exif=exif)
    stored, upright = (load_as_advised(root, choice)[0]["image"] for choice in ("as stored", "upright"))
    np.testing.assert_array_equal(np.rot90(stored, 2 if orientation == 3 else -1), upright)
