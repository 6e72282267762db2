"""Published layouts load as they are. Any other is refused with a call that loads it, or is described."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.formats.load import OpenDataset
from tests.helpers import load_as_advised, random_images, write_files
from tests.photos import encoded, write_photos

MASK = np.resize(np.uint8([0, 1, 2]), (12, 12))
YOLO, VOC = "0 0.5 0.5 0.25 0.25\n", "<annotation></annotation>"


def write(root, files):
    """A file's content is text, a mask's pixels, or None for a photo of its own."""
    for seed, (name, content) in enumerate(files.items()):
        pixels = random_images(1, (12, 12, 3), seed)[0] if content is None else content
        kind = "JPEG" if name.lower().endswith(("jpg", "jpeg")) else "PNG"
        write_files(root, {name: content.encode() if isinstance(content, str) else encoded(pixels, kind)})
    return root


def each(*templates, **values):
    """Photos at each template, or masks where it starts with "+", for all values of its placeholders."""
    files = {}
    for template in templates:
        names = [template.lstrip("+")]
        for key, own in ({"n": range(3)} | values).items():
            names = [name.replace(f"{{{key}}}", str(value)) for name in names for value in own]
        files |= dict.fromkeys(names, MASK if template[0] == "+" else None)
    return files


def sizes(root, **options):
    dataset = OpenDataset(root, **options)
    return {split: len(dataset.load(split)) for split in dataset.splits}


def named_labels(source):
    paths, names = source.paths(slice(None)), source.info.class_names
    return {Path(path).name: names[label] for path, label in zip(paths, source.column("label"), strict=True)}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


PUBLISHED = {
    "VOC boxes": (
        each("VOC/JPEGImages/a{n}.jpg")
        | {f"VOC/Annotations/a{n}.xml": VOC for n in range(3)}
        | {
            f"VOC/ImageSets/Main/{k}.txt": v
            for k, v in {"train": "a0\na1", "val": "a2", "test": "b0"}.items()
        },
        {"train": 2, "validation": 1},
        ["image", "boxes", "box_labels", "box_difficult"],
    ),
    "VOC masks": (
        each(
            "JPEGImages/{n}.jpg",
            "JPEGImages/other.jpg",
            "+SegmentationClass/{n}.png",
            "+SegmentationObject/0.png",
        )
        | {"ImageSets/Segmentation/train.txt": "0\n1\n", "ImageSets/Segmentation/val.txt": "2\n"},
        {"train": 2, "validation": 1, "unassigned": 1},
        ["image", "segmentation"],
    ),
    "Cityscapes": (
        each(
            "leftImg8bit/{s}/ulm/ulm_{n}_19_leftImg8bit.png",
            "gtFine/{s}/ulm/ulm_{n}_19_gtFine_color.png",
            "+gtFine/{s}/ulm/ulm_{n}_19_gtFine_labelIds.png",
            s=["train", "val", "test"],
        ),
        {"train": 3, "validation": 3, "test": 3},
        ["image", "segmentation"],
    ),
    "ADE20K": (
        each("images/{s}/ADE_{s}_{n}.jpg", "+annotations/{s}/ADE_{s}_{n}.png", s=["training", "validation"])
        | {"sceneCategories.txt": "ADE_training_0 airport\nADE_training_1 attic\n", "objectInfo150.txt": ""},
        {"train": 3, "validation": 3},
        ["image", "segmentation"],
    ),
    "CUB-200": (
        each("images/{c}/{c}{n}.jpg", c=["001.Wren", "002.Tern"], n=[0, 1])
        | {
            "images.txt": "".join(
                f"{2 * k + n} {c}/{c}{n}.jpg\n"
                for k, c in enumerate(["001.Wren", "002.Tern"])
                for n in (0, 1)
            )
        }
        | {
            "train_test_split.txt": "0 1\n1 0\n2 1\n3 1\n",
            "image_class_labels.txt": "0 1\n",
            "parts/part_locs.txt": "",
        },
        {"train": 3, "test": 1},
        ["image", "label"],
    ),
    "Food-101": (
        each("food/images/{c}/{n}.jpg", c=["pie", "soup"], n=[0, 1])
        | {
            "food/meta/train.txt": "pie/0\nsoup/0\nsoup/1\n",
            "food/meta/test.txt": "pie/1\n",
            "food/meta/test.json": "{}",
        },
        {"train": 3, "test": 1},
        ["image", "label"],
    ),
    "Oxford Pets": (
        each("images/{c}_{n}.jpg", "+annotations/trimaps/{c}_{n}.png", c=["Bengal", "shiba_inu"], n=[1, 2])
        | {
            "annotations/trainval.txt": "Bengal_1 1 1 1\nshiba_inu_1 2 2 1\n",
            "annotations/test.txt": "Bengal_2 1 1 1\n",
        }
        | {"images/Bengal_1.mat": ""},
        {"train": 2, "test": 1, "unassigned": 1},
        ["image", "label", "segmentation"],
    ),
    "Tiny ImageNet": (
        each("train/{c}/images/{c}_{n}.JPEG", "val/images/val_0.JPEG", "test/images/test_0.JPEG", c="ab")
        | {
            "val/val_annotations.txt": "val_0.JPEG\tb\t0\t0\n",
            "train/a/a_boxes.txt": "a_0.JPEG\t0\n",
            "wnids.txt": "a",
        },
        {"train": 6, "validation": 1, "test": 1},
        ["image", "label"],
    ),
    "Roboflow's classes": (
        each("{s}/{n}.jpg", s=["train", "valid"], n=[0, 1])
        | {f"{s}/_classes.csv": "filename, cat, dog\n0.jpg, 1, 0\n1.jpg, 0, 1\n" for s in ("train", "valid")}
        | {"README.dataset.txt": "0.jpg"},
        {"train": 2, "validation": 2},
        ["image", "label"],
    ),
    "Roboflow's masks": (
        each("{s}/{n}_jpg.rf.a.jpg", "+{s}/{n}_jpg.rf.a_mask.png", s=["train", "valid"])
        | {f"{s}/_classes.csv": "Pixel Value, Class\n0, back\n1, shelf\n2, box" for s in ("train", "valid")},
        {"train": 3, "validation": 3},
        ["image", "segmentation"],
    ),
    "captions": (
        each("{s}/{n}.png", s=["train", "test"])
        | {f"{s}/{n}.txt": f"a {s} {n}" for s in ("train", "test") for n in (0, 1)},
        {"train": 3, "test": 3},
        ["image", "caption"],
    ),
    "YOLO beside the images": (
        each("{n}.jpg") | {f"{n}.txt": YOLO * n for n in range(3)},
        {"train": 3},
        ["image", "boxes", "box_labels"],
    ),
    "YOLO's folders": (
        each("images/{s}/{n}.jpg", s=["train", "val"])
        | {"labels/train/0.txt": YOLO, "data.yaml": "names: [a]"},
        {"train": 3, "validation": 3},
        ["image", "boxes", "box_labels"],
    ),
}


@pytest.mark.parametrize(("files", "splits", "fields"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_layout_needs_no_arguments(root, files, splits, fields):
    assert sizes(write(root, files | {"README.md": "", "LICENSE.txt": "", ".git/a.png": None})) == splits
    source = ip.load(root)
    assert list(source.info.fields) == fields
    if "segmentation" in fields:
        np.testing.assert_array_equal(source[0]["segmentation"], MASK)


def test_what_published_layouts_say_of_their_labels(tmp_path):
    def loaded(name, split="train"):
        return ip.load(write(tmp_path / name, PUBLISHED[name][0]), split)

    assert named_labels(loaded("Oxford Pets")) == {"Bengal_1.jpg": "Bengal", "shiba_inu_1.jpg": "shiba_inu"}
    assert named_labels(loaded("CUB-200", "test")) == {"001.Wren1.jpg": "001.Wren"}
    assert named_labels(loaded("Tiny ImageNet", "val")) == {"val_0.JPEG": "b"}
    assert loaded("Roboflow's classes").column("label").tolist() == [[1, 0], [0, 1]]
    assert loaded("Roboflow's masks").info.label_names["segmentation"] == ["back", "shelf", "box"]
    assert list(loaded("Cityscapes", "test").info.fields) == ["image"]
    source = loaded("captions", "test")
    captions = dict(
        zip((Path(x).stem for x in source.paths(slice(None))), source.column("caption"), strict=True)
    )
    assert captions == {"0": "a test 0", "1": "a test 1", "2": ""}


def test_img2datasets_folders_are_shards(root):
    for shard in ("00000", "00001"):
        notes = {f"{shard}/{shard}{n}.json": json.dumps({"key": f"{shard}{n}", "width": n}) for n in range(3)}
        write(
            root,
            each(f"{shard}/{shard}{{n}}.jpg")
            | notes
            | {f"{shard}/{shard}0.txt": "a", f"{shard}_stats.json": "{}"},
        )
        pq.write_table(pa.table({"key": [shard]}), root / f"{shard}.parquet")
    source = ip.load(root)
    assert "label" not in source.info.fields and sorted(source.column("caption")) == [""] * 4 + ["a"] * 2
    assert source.column("key").tolist() == [Path(path).stem for path in source.paths(slice(None))]


@pytest.mark.parametrize("labels", [[2, 0, 1], [[0.5, 1], [1, 0], [0, 0]], None])
def test_stylegans_zip(root, labels):
    names = [f"0000{n // 2}/img{n:08}.png" for n in range(3)]
    pairs = labels and list(zip(names, labels, strict=True))
    write(root, dict.fromkeys(names) | {"dataset.json": json.dumps({"labels": pairs})})
    source = ip.load(shutil.make_archive(str(root), "zip", root))
    rows = np.argsort(source.paths(slice(None)))
    assert (source.column("label")[rows].tolist() if "label" in source.info.fields else None) == labels


SPLITS = ["train", "test"]


@pytest.mark.parametrize(
    ("files", "choice", "size", "fields"),
    [
        (each("{s}/{s}{n}.png", "+{s}annot/{s}{n}.png", s=SPLITS), "are masks", 3, ["segmentation"]),
        (each("scans/{n}.png", "+outlines/{n}.png"), "are masks", 3, ["segmentation"]),
        (each("{c}/{c}{n}.png", "+{c}/{c}{n}_mask.png", c="ab"), "are masks", 6, ["label", "segmentation"]),
        (
            each("{c}/Imgs/{c}{n}.jpg", "+{c}/Imgs/{c}{n}.png", c="ab"),
            "are masks",
            6,
            ["label", "segmentation"],
        ),
        (each("{c}/images/{n}.png", "+{c}/masks/{n}.png", c="ab"), "are masks", 6, ["label", "segmentation"]),
        (
            each("images/{c}/{n}.png", "+masks/{c}/{n}.png", c="ab"),
            "they are classes",
            6,
            ["label", "segmentation"],
        ),
        (
            each("images/{c}/{n}.png", "+masks/{c}/{n}.png", c="ab"),
            "they are not",
            6,
            ["part", "segmentation"],
        ),
        (each("img_{n}.png", "+seg_{n}.png"), "are masks", 3, ["segmentation"]),
        (
            each(
                "{s}/images/{n}_{s}.png",
                "+{s}/1st_manual/{n}_manual1.png",
                "+{s}/mask/{n}_{s}_mask.png",
                s=SPLITS,
            ),
            "_manual1.png are masks",
            3,
            ["segmentation"],
        ),
        (each("{s}/input/{n}.png", "{s}/gt/{n}.png", s=SPLITS), "paired images", 3, ["target"]),
        (
            each("{s}/low/{n}.png", "{s}/high/{n}.png", s=["our485", "eval15"]),
            "paired images",
            3,
            ["part", "target"],
        ),
        (each("photo/{n}.png", "alpha/{n}.png"), "paired images", 3, ["target"]),
        (each("imagesTr/c_00{n}_0000.png", "+labelsTr/c_00{n}.png"), "are masks", 3, ["segmentation"]),
        (each("image_2/um_0{n}.png", "+gt_image_2/um_road_0{n}.png"), "are masks", 3, ["segmentation"]),
        (each("Image_0{n}L.jpg", "+Image_0{n}L_1stHO.png"), "are masks", 3, ["segmentation"]),
        (each("{s}{c}/{s}{c}{n}.jpg", s=SPLITS, c="AB"), "a split and a class", 6, ["label"]),
        (each("{c}/{s}/{n}.png", c="ab", s=SPLITS), "are classes", 6, ["label"]),
        (each("{s}/{c}/{n}.png", s=["old", "new"], c="ab"), "the train split", 6, ["label"]),
        (each("batch{b}/{b}{n}.png", b="01"), "no labels", 6, []),
        (each("0{b}000/0{b}00{n}.png", b="01"), "no labels", 6, []),
        (each("doc/figure.png", "src/logo.png") | {"src/main.py": ""}, "no labels", 2, []),
        (each("{c}/{n}.png", c=["bus", "car", "test", "train"]), "are classes", 12, ["label"]),
        (each("{c}/{c}{n}.png", c=["query", "gallery"]), "no labels", 6, []),
        (each("{s}/{c}/{n}.png", "extra/{n}.png", s=SPLITS, c="ab"), "not part of the data", 6, ["label"]),
        (each("{c}/{n}.png", "preview.png", c="ab"), "not part of the data", 6, ["label"]),
        (each("{c}/{s}_{n}.png", c="ab", s=SPLITS), "give the splits", 6, ["label"]),
        (
            each("{c}/{c}{n}.png", c="ab") | {"train.txt": "a/a0.png\nb/b0.png", "test.txt": "a/a1.png"},
            "give the splits",
            2,
            ["label"],
        ),
        (each("{n}.jpg") | {"instances.json": '{"images": [{"file_name": "0.jpg"}]}'}, "not part of", 3, []),
        (each("{n}.jpg") | {f"{n}.txt": str(n) for n in range(3)}, "not part of the data", 3, []),
    ],
)
def test_a_refusal_prints_a_call_that_loads_it(root, files, choice, size, fields):
    source = load_as_advised(write(root, files), choice)
    assert len(source) == size and [x for x in source.info.fields if x not in ("image", "name")] == fields


@pytest.mark.parametrize(
    "files",
    [
        each("scans/{n}.jpg")
        | {f"lesions/{n}.jpg": np.pad(np.full((8, 8), 255, np.uint8), (0, 8)) for n in range(3)},
        each("scans/{n}.jpg") | {f"lesions/{n}.png": MASK[:6, :6] // 2 for n in range(3)},
        each("HR/000{n}.png", "LR/000{n}x2.png"),
    ],
    ids=["JPEG", "half the size", "super-resolution"],
)
def test_paired_files_that_could_not_be_loaded_as_they_are_never_become_classes(root, files):
    with pytest.raises(ip.DataError, match="that pair with"):
        ip.load(write(root, files))


@pytest.mark.parametrize(
    "names", [("clean", "dirty"), ("high", "low", "medium"), ("mask", "no_mask"), ("beaker", "test_tube")]
)
def test_classes_whose_names_could_be_roles_or_splits(root, names):
    assert ip.load(write(root, each("{c}/{n}.jpg", c=names))).info.class_names == list(names)


def test_one_folder_is_a_class_only_if_the_user_says_so(root):
    assert "label" not in ip.load(write(root, each("download/{n}.png"))).info.fields
    assert ip.load(root, class_names=["other", "download"]).column("label").tolist() == [1, 1, 1]


def test_a_test_folder_alone_numbers_its_classes_as_train_does(root):
    write(root, each("train/{c}/{n}.png", c="abc") | each("test/c/{n}.png") | each("test/b/{n}.png"))
    assert set(ip.load(root / "test").column("label")) == {1, 2}


def test_a_card_gives_the_splits_of_folders(root):
    paths = [{"split": "train", "path": "a/*"}, {"split": "test", "path": "b/*"}]
    card = f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': paths}])}\n---\n"
    assert sizes(write(root, each("{c}/{c}{n}.png", c="ab") | {"README.md": card})) == {"train": 3, "test": 3}


def test_a_stray_shard_does_not_hide_the_photos(root):
    write(root, each("{c}/{c}{n}.png", c="ab", n=range(10)))
    pq.write_table(pa.table({"image": [encoded(MASK, "PNG")]}), root / "train-00000-of-00001.parquet")
    assert len(load_as_advised(root, "the images are the data")) == 20


def test_a_split_is_read_again_when_the_masks_of_train_change_what_255_means(root):
    stark = np.uint8(255) * (MASK == 1)
    write(
        root,
        each("{s}/images/{s}{n}.png", s=SPLITS)
        | dict.fromkeys(each("{s}/masks/{s}{n}.png", s=SPLITS), stark),
    )
    assert ip.load(root, "test")[0]["segmentation"].max() == 1
    write(root, each("+train/masks/train{n}.png"))
    assert ip.load(root, "test")[0]["segmentation"].max() == 255


@pytest.mark.parametrize("levels", [[0, 14, 38, 75], [0, 254, 255], [0, 127, 128, 255]])
def test_gray_levels_that_lie_close_together_are_no_class_numbers(root, levels):
    classes = np.resize(np.arange(len(levels)), (12, 12))
    write(root, each("images/{n}.png") | dict.fromkeys(each("masks/{n}.png"), np.uint8(levels)[classes]))
    np.testing.assert_array_equal(load_as_advised(root, "your own names")[0]["segmentation"], classes)


def test_soft_edges_in_a_palette_are_no_classes(root):
    rows, columns = np.mgrid[:64, :64]
    disc = (255 * (20 - np.hypot(rows - 31.7, columns - 32.6)).clip(0, 1)).astype(np.uint8)
    write(root, {f"images/{n}.png": random_images(1, (64, 64, 3), n)[0] for n in range(3)})
    write_files(root, {f"masks/{n}.gif": encoded(disc, "GIF") for n in range(3)})
    np.testing.assert_array_equal(load_as_advised(root, "the nearer")[0]["segmentation"], disc > 127)


def test_a_figure_in_a_readme_and_a_list_of_the_class_names_are_no_problem(root):
    notes = {"README.md": "![](all%20classes.png)", "labels.txt": "0 a\n1 b\n", "notes.txt": "From 2020."}
    assert len(ip.load(write(root, each("{c}/{n}.png", "all classes.png", c="ab") | notes))) == 6


def test_placeholders_join_files_and_become_text(root):
    write(root, each("photos/{s}/{p}-{n}.JPG", "+gt/{s}/{p}-{n}_m.png", s=["train", "val"], p=["007", "008"]))
    files = {"image": "photos/{split}/{patient}-{n}.jpg", "segmentation": "gt/{split}/{patient}-{n}_m.png"}
    source = ip.load(root, "validation", files=files, group="Patient")
    assert sorted(source.column("patient")) == ["007"] * 3 + ["008"] * 3 and source.info.group == "patient"
    (root / "gt/val/007-1_m.png").unlink()
    with pytest.raises(ip.DataError, match=r"007-1\.JPG: it has no mask"):
        ip.load(root, "val", files=files)
    write(root, each("photos/val/other.png"))
    assert len(load_as_advised(root, "not part of the data", files=files)) == 6


def test_split_lists_name_paths_or_stems_and_may_give_labels(root):
    lists = {
        "meta/a.txt": "name\r\nx0 cat\r\nphotos\\x 1.png dog\r\n",
        "meta/b.txt": "/data/photos/x2.png,cat\n",
    }
    write(root, dict.fromkeys(["photos/x0.png", "photos/x 1.png", "photos/x2.png"]) | lists)
    splits = {"train": "meta/a.txt", "val": "meta/b.txt"}
    assert named_labels(ip.load(root, splits=splits)) == {"x0.png": "cat", "x 1.png": "dog"}
    assert len(ip.recipes.split_sources(root, splits)["validation"]) == 1
    write(root, each("photos/x3.png"))
    assert len(load_as_advised(root, "in no list", splits=splits)) == 2
    (root / "photos/x0.png").unlink()
    with pytest.raises(ip.DataError, match="names 1 image"):
        ip.load(root, splits=splits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": "{label}/*.jpg"}, "No file .* fits"),
        ({"files": "{label/*"}, "Write a placeholder"),
        ({"files": {"segmentation": "*"}}, "needs a template for 'image'"),
        ({"files": {"image": "a/*", "mask": "b/*"}}, "shares no placeholder"),
        ({"files": {"image": "a/{name}.png", "mask": "c/{name}.png"}}, "joins an image"),
        ({"splits": {"train": "train.txt"}}, "matches no image and no list"),
        ({"splits": ["train.txt"]}, "must be a dict"),
        ({"splits": "column"}, "has no table"),
        ({"ignore": [3]}, "takes paths or patterns"),
        ({"encoding": "latin-99"}, "no encoding"),
        ({"palette": {"a": "red"}}, "a gray level or a colour"),
        ({"palette": {"a": 0}}, "palette is for masks"),
        ({"group": "patient"}, "Unknown field for group"),
    ],
)
def test_an_argument_that_cannot_be_used(root, options, message):
    with pytest.raises((ValueError, ip.DataError), match=message):
        ip.load(write(root, each("{c}/{n}.png", c="ab")), **options)


def test_the_command_line_is_told_its_own_flags(root, capsys):
    colours = np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[MASK]
    write(root, each("scans/{n}.png", "doc/a.png") | {f"outlines/{n}.png": colours for n in range(3)})
    flags = []
    for choice in ("are masks", "your own names"):
        with pytest.raises(SystemExit) as caught:
            main(["info", str(root), *flags])
        (line,) = (line for line in str(caught.value).splitlines() if choice in line)
        flags = shlex.split(line[line.index(": --") + 2 :])
    main(["info", str(root), *flags])
    assert "train: 3 examples" in capsys.readouterr().out and "class1=0,255,0" in flags


def test_a_template_that_could_give_two_classes_is_refused(tmp_path):
    write_photos(root := tmp_path / "traps", ["0501_roe_deer_1.jpg", "0502_red_deer_2.jpg", "0503_fox_3.jpg"])
    with pytest.raises(ip.DataError, match=r"the class 'r.._deer' or 'deer'"):
        ip.load(root, files="{date}_{label}_{n}.jpg")
    assert ip.load(root, files="????_{label}_{n}.jpg").info.class_names == ["fox", "red_deer", "roe_deer"]
    assert ip.load(root, files="*_{label}_{n}.jpg").info.class_names == ["deer", "fox"]


def test_a_suggestion_with_only_a_test_list_trains_on_the_rest(tmp_path):
    write_photos(root := tmp_path / "pets", [f"{pet}/{n}.jpg" for pet in ("cat", "dog") for n in range(3)])
    write_files(root, {"holdout.txt": b"cat/0.jpg\ndog/0.jpg\n"})
    with pytest.raises(ip.DataError) as caught:
        ip.load(root)
    (call,) = (line for line in str(caught.value).splitlines() if "splits=" in line)
    assert len(eval(call[call.index("ip.load(") :])) == 4
