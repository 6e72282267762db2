"""Boxes and keypoints, from each published format and from arrays."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.formats import coco_file
from tests import boxes as writers
from tests.boxes import CATEGORY_IDS, CLASSES, painted_scenes, voc_xml, write_beside, write_coco, write_yolo
from tests.helpers import load_as_advised, write_files
from tests.photos import encoded

SCENES = painted_scenes(10)
TRAIN = [scene for scene in SCENES if scene.split == "train"]
FORMS = {
    "VOC": (writers.write_voc, {}),
    "XML beside": (lambda r, s: write_beside(r, s, "{split}/{name}.png", "{split}/{name}.xml", voc_xml), {}),
    "YOLO": (write_yolo, {}),
    "Roboflow": (lambda r, s: write_yolo(r, s, "{split}/images/{name}.png", "{split}/labels/{name}.txt"), {}),
    "COCO": (write_coco, {}),
    "CSV": (writers.write_csv, {}),
    "CSV of sizes": (lambda r, s: writers.write_csv(r, s, "xywh", lambda x: x.sized), {"box_format": "xywh"}),
    "CSV of lists": (
        lambda r, s: writers.write_csv(r, s, ["bbox"], lambda x: [[str(box)] for box in x.sized.tolist()]),
        {"box_format": "COCO"},
    ),
    "metadata": (writers.write_metadata, {"box_format": "xywh"}),
    "Parquet": (writers.write_parquet, {"box_format": "xywh"}),
}


def assert_has(source, scenes, names=CLASSES):
    assert len(source) == len(scenes) and list(source.info.label_names["box_labels"]) == names
    by_pixels = {scene.image.tobytes(): scene for scene in scenes}
    for example in source:
        scene = by_pixels.pop(example["image"].tobytes())
        np.testing.assert_allclose(example["boxes"], scene.boxes, atol=1e-4)
        assert example["boxes"].dtype == np.float32 and example["boxes"].shape == (len(scene.labels), 4)
        np.testing.assert_array_equal(example["box_labels"], scene.labels.astype(np.int32), strict=True)


def lists(scenes=SCENES):
    return {"boxes": [scene.boxes for scene in scenes], "box_labels": [scene.labels for scene in scenes]}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_boxes(form, tmp_path):
    write, options = FORMS[form]
    root = write(tmp_path / "set", SCENES)
    assert_has(source := ip.load(root, **options), TRAIN)
    assert_has(ip.load(root, "validation", **options), [x for x in SCENES if x.split == "val"])
    assert "label" not in source.info.fields
    assert_has(pickle.loads(pickle.dumps(source)), TRAIN)
    without = ip.load(root, box_format="", **({"label": ""} if form[:3] in ("CSV", "Par") else {}))
    assert "boxes" not in without.info.roles
    if options:
        with pytest.raises(
            ip.DataError, match=r"does not say what their four numbers are(.|\n)*box_format='xywh'"
        ):
            ip.load(root)


@pytest.mark.parametrize("form", ["VOC", "YOLO", "COCO", "CSV"])
def test_a_smaller_store_has_its_boxes_in_its_own_pixels(form, tmp_path):
    root = FORMS[form][0](tmp_path / "set", SCENES)
    whole, small = ip.load(root), ip.load(root, store_size=48)
    for large, example in zip(whole, small, strict=True):
        assert example["original_size"].tolist() == list(large["image"].shape[:2])
        scale = np.tile(np.divide(example["image"].shape[1::-1], large["image"].shape[1::-1]), 2)
        np.testing.assert_allclose(example["boxes"], large["boxes"] * scale, atol=1e-4)
    batches = ip.eval_batches(small, 8, transform=ip.resize_with_pad(32))
    batch = next(iter(batches))
    np.testing.assert_allclose(
        batches.original_boxes(batch["boxes"], batch["id"])[0, :1], whole[0]["boxes"][:1], atol=1e-3
    )


def test_flags_and_ids_are_kept_through_saving_and_a_bucket(tmp_path, server):
    root = write_coco(tmp_path / "set", SCENES, lambda content: content["annotations"][1].update(iscrowd=1))
    source = ip.load(root)
    source.save(server.folder / "b/copy")
    streamed = ip.load("gs://b/copy", cache_limit=0)
    assert streamed.remotes and list(streamed.info.category_ids) == CATEGORY_IDS
    assert list(ip.load("gs://b/copy", box_format="").info.fields) == ["image", "image_id"]
    assert streamed[0]["box_crowd"].tolist() == [False, True, False] and streamed[0]["box_area"][0] == 7.5
    transform = ip.chain(ip.random_flip(), ip.large_scale_jitter(64))
    for name, values in ip.Loader(source, 8, transform=transform)[1].items():
        np.testing.assert_array_equal(ip.Loader(streamed, 8, transform=transform)[1][name], values)
    for example in ip.load(writers.write_voc(tmp_path / "voc", SCENES)):
        assert example["box_difficult"].tolist() == (example["box_labels"] == 1).tolist()


@pytest.mark.parametrize("least_to_skim", [0, 1 << 24])
def test_cocos_captions_boxes_and_keypoints_make_one_split(least_to_skim, tmp_path, monkeypatch):
    monkeypatch.setattr(coco_file, "_LEAST_CHARACTERS_TO_SKIM", least_to_skim)
    root, content = write_coco(tmp_path / "set", TRAIN), writers.coco_content(TRAIN)
    person = content["annotations"][1] | {"keypoints": [1, 2, 2, 0, 0, 0, 5, 6, 1]}
    category = {"id": person["category_id"], "name": "x", "keypoints": ["nose", "left_eye", "right_eye"]}
    files = {
        "person_keypoints": content | {"annotations": [person], "categories": [category]},
        "captions": {"images": content["images"], "annotations": [{"image_id": 1, "caption": "two"}]},
    }
    write_files(root, {f"annotations/{k}_train2017.json": json.dumps(v).encode() for k, v in files.items()})
    assert_has(source := ip.load(root), TRAIN)
    assert source[0]["keypoints"].reshape(3, 9).tolist() == [[0] * 9, person["keypoints"], [0] * 9]
    assert source[1]["caption"] == ("two",) and source.info.label_names["keypoints"] == category["keypoints"]
    assert ip.load(root / "annotations/person_keypoints_train2017.json")[0]["keypoints"].shape == (1, 3, 3)
    assert list(ip.load(root, box_format="").info.fields) == ["image", "caption", "image_id"]


def test_a_split_that_lists_fewer_categories_keeps_their_numbers(tmp_path):
    def only_those_used(content):
        used = {each["category_id"] for each in content["annotations"]}
        content["categories"] = [each for each in content["categories"] if each["id"] in used]

    held_out = SCENES[3]._replace(split="val", labels=np.array([2]))
    assert_has(
        ip.load(write_coco(tmp_path / "set", [SCENES[0], held_out], only_those_used), "val"), [held_out]
    )


def test_yolos_polygons_poses_and_lists(tmp_path):
    root = write_yolo(
        tmp_path / "set", SCENES[:3], "images/{name}.png", "labels/{name}.txt", "train: a.txt\nval: b.txt"
    )
    text = "\ufeff2 .25 .1 .5 .1 .5 1.005\r\n\r\n2 .25 .1 .5 .1 .5 1.005\r\n"
    lines = {
        "a.txt": "./images/s1.png\n./images/s2.png",
        "b.txt": "images/s0.png",
        "labels/gone.txt": "0 .5 .5 1 1",
    }
    write_files(root, {name: content.encode() for name, content in (lines | {"labels/s0.txt": text}).items()})
    for path in (root, root / "data.yaml"):
        assert_has(ip.load(path), SCENES[1:3])
        np.testing.assert_allclose(ip.load(path, "val")[0]["boxes"], [[30, 10, 60, 100]], atol=1e-4)
    root = write_yolo(tmp_path / "pose", SCENES[:1], more="kpt_shape: [3, 2]\nflip_idx: [2, 1, 0]")
    write_files(root, {"labels/train/s0.txt": b"0 .5 .5 1 1 .25 .1 0 0 .5 .2"})
    assert ip.load(root)[0]["keypoints"].tolist() == [[[30, 10, 2], [0, 0, 0], [60, 20, 2]]]
    batch = ip.Loader(ip.load(root), 16, transform=ip.random_flip())[0]
    assert {tuple(x) for x in batch["keypoints"][:, 0, 0].tolist()} == {(30, 10, 2), (60, 20, 2)}


@pytest.mark.parametrize(
    ("form", "file", "old", "new", "message"),
    [
        ("VOC", "Annotations/s1.xml", "<ymax>", "<ymax>x", r"s1\.xml, object 1: 'boxes' has .* finite"),
        ("VOC", "Annotations/s1.xml", "<xmax>", "<xmax>-", r"s1\.xml, object 1: .* negative"),
        ("VOC", "Annotations/s1.xml", "</annotation>", "", r"s1\.xml: no element found: line 1"),
        (
            "YOLO",
            "labels/train/s1.txt",
            "\n",
            "\n7 .5 .5 .1 .1\n",
            r"s1\.txt, line 2: .* none of the 3 classes",
        ),
        ("YOLO", "labels/train/s1.txt", "\n", "\n1.5 .5 .5 .1 .1\n", r"s1\.txt, line 2: .* none of the 3"),
        ("YOLO", "labels/train/s1.txt", "\n", "\n1 50 50 10 10\n", r"s1\.txt, line 2: .* not fractions"),
        ("YOLO", "labels/train/s1.txt", "\n", " 0.9\n", r"s1\.txt, line 1: .* needs 5 numbers"),
        (
            "COCO",
            "annotations/instances_train2017.json",
            '"bbox": [',
            '"bbox": [1, ',
            r"json, image 0 .*annotation 0",
        ),
        (
            "COCO",
            "annotations/instances_train2017.json",
            '"bbox": [',
            '"bbox": [500',
            "outside its 120 x 100 image",
        ),
        ("COCO", "annotations/instances_train2017.json", '"width": 120', '"width": 240', "are for 240 x 100"),
        (
            "CSV",
            "boxes.csv",
            "s1.png,train,",
            "s1.png,train,x",
            r"the box in .*boxes\.csv, line 3: .* finite",
        ),
        ("metadata", "train/metadata.jsonl", '"bbox": [[', '"bbox": [[1, ', r"jsonl, line 1 .*box 0"),
    ],
)
def test_a_bad_annotation_is_reported_with_its_place(form, file, old, new, message, tmp_path):
    write, options = FORMS[form]
    root = write(tmp_path / "set", SCENES)
    assert len(ip.load(root, **options)) == len(TRAIN)
    (root / file).write_text((root / file).read_text().replace(old, new, 1))
    with pytest.raises(ip.DataError, match=message):
        ip.load(root, **options)
    assert len(ip.load(root, skip_bad_files=True, **options)) == len(TRAIN) - 1


def test_an_image_without_its_xml_is_not_taken_for_an_empty_one(tmp_path):
    root = writers.write_voc(tmp_path / "set", SCENES)
    (root / "Annotations/s1.xml").unlink()
    with pytest.raises(ip.DataError, match=r"s1\.png: it has no file of boxes"):
        ip.load(root)


def test_voc_with_masks_gives_its_boxes_on_request(tmp_path):
    root = writers.write_voc(tmp_path / "set", SCENES)
    mask = encoded(Image.fromarray(np.eye(100, 120, dtype=np.uint8)), "PNG")
    write_files(root, {"SegmentationClass/s0.png": mask, "ImageSets/Segmentation/train.txt": b"s0"})
    assert list(ip.load(root).info.fields) == ["image", "segmentation"]
    assert_has(ip.load(root, box_format="voc"), TRAIN)


def test_templates_read_boxes_beside_class_folders(tmp_path):
    root = write_beside(tmp_path / "set", SCENES, "{split}s/{name}.png", "{split}s/{name}.xml", voc_xml)
    assert list(ip.load(root).info.fields) == ["image", "label"]
    assert_has(ip.load(root, files={"image": "{label}/{name}.png", "boxes": "{label}/{name}.xml"}), SCENES)


@pytest.mark.parametrize(
    ("orientation", "size", "outcome"),
    [(6, (120, 100), None), (6, (100, 120), "use_exif=False"), (3, (100, 120), "which way up")],
)
def test_boxes_on_a_photo_that_exif_turns(orientation, size, outcome, tmp_path):
    root = write_coco(
        tmp_path / "set", SCENES[:1], lambda x: x["images"][0].update(height=size[0], width=size[1])
    )
    exif = Image.Exif()
    exif[0x0112] = orientation
    write_files(root, {"train2017/s0.png": encoded(Image.fromarray(SCENES[0].image), exif=exif)})
    if outcome:
        with pytest.raises(ip.DataError, match=outcome):
            ip.load(root)
    source = ip.load(root, use_exif=False if outcome else None)
    assert source[0]["image"].shape[:2] == size and source[0]["boxes"].tolist() == SCENES[0].boxes.tolist()


def test_a_table_does_not_guess_its_boxes_classes(tmp_path):
    root = writers.write_csv(tmp_path / "set", SCENES)
    lines = (root / "boxes.csv").read_text().replace(",class", ",kind").splitlines()
    (root / "boxes.csv").write_text("\n".join(f"{x},{n % 2 if n else 'judge'}" for n, x in enumerate(lines)))
    assert_has(load_as_advised(root, "If it is 'kind'"), TRAIN)
    assert len(ip.load(root, box_format="", label="")) == sum(max(len(x.labels), 1) for x in TRAIN)


def test_a_table_with_a_row_for_each_box_may_name_masks(tmp_path):
    rows = ["a.png,m/a.png,1,1,4,4,x", "a.png,m/a.png,2,2,6,6,y", "b.png,m/b.png,1,2,3,4,y"]
    files = {"boxes.csv": "\n".join(["image,gt,xmin,ymin,xmax,ymax,class", *rows]).encode()}
    for number, name in enumerate("ab"):
        files[f"{name}.png"] = encoded(np.zeros((8, 8, 3), np.uint8), "PNG")
        files[f"m/{name}.png"] = encoded(np.full((8, 8), number + 1, np.uint8), "PNG")
    write_files(tmp_path / "set", files)
    source = ip.load(tmp_path / "set/boxes.csv", roles={"gt": "label_map"})
    assert [(len(example["boxes"]), example["gt"].max()) for example in source] == [(2, 1), (1, 2)]


@pytest.mark.slow
def test_tfds(tmp_path):
    import tensorflow_datasets as tfds

    from tests.tfds_folders import write_custom

    def example(scene):
        boxes = [tfds.features.BBox(*box[[1, 0, 3, 2]]) for box in scene.boxes / scene.sides]
        return {
            "image": scene.image,
            "objects": {"bbox": boxes, "label": scene.labels, "is_crowd": scene.labels == 0},
        }

    members = {
        "bbox": tfds.features.BBoxFeature(),
        "label": tfds.features.ClassLabel(names=CLASSES),
        "is_crowd": np.bool_,
    }
    features = {"image": tfds.features.Image(), "objects": tfds.features.Sequence(members)}
    folder = write_custom(tmp_path, "cells", features, {"train": list(enumerate(map(example, SCENES)))})
    assert_has(source := ip.load(folder), SCENES)
    assert source[0]["box_crowd"].tolist() == (source[0]["box_labels"] == 0).tolist()
    assert source.digest == ip.load(folder, box_format="").digest


@pytest.mark.parametrize(
    ("box_format", "box"),
    [
        ("xyxy", [2, 4, 10, 8]),
        ("xywh", [2, 4, 8, 4]),
        ("cxcywh", [6, 6, 8, 4]),
        ("yxyx", [4, 2, 8, 10]),
        ("voc", [3, 5, 10, 8]),
        ("yolo", [0.3, 0.375, 0.4, 0.25]),
        ("tfds", [0.25, 0.1, 0.5, 0.5]),
    ],
)
def test_each_box_format(box_format, box):
    source = ip.from_arrays(
        {"image": np.zeros((1, 16, 20, 3), np.uint8), "boxes": [[box]]}, box_format=box_format
    )
    assert source[0]["boxes"].tolist() == [[2, 4, 10, 8]] and source[0]["box_labels"].tolist() == [0]


def test_lists_of_arrays_with_files_objects_and_columns(tmp_path):
    write_files(tmp_path, {scene.file: scene.data for scene in SCENES})
    paths = [tmp_path / scene.file for scene in SCENES]
    assert_has(source := ip.from_files(paths, fields=lists(), class_names=CLASSES), SCENES)
    examples = [{"image": x.image, "boxes": x.boxes, "box_labels": x.labels} for x in SCENES]
    assert_has(ip.as_source(examples, class_names=CLASSES), SCENES)
    named = [[CLASSES[label] for label in scene.labels] for scene in SCENES]
    assert_has(ip.from_files(paths).with_columns(boxes=lists()["boxes"], box_labels=named), SCENES)
    weighted = source.with_columns(box_weight=[scene.labels / 2 for scene in SCENES], age=np.arange(10))
    assert_has(weighted, SCENES)
    assert weighted.info.roles["box_weight"] == "per_box" and weighted.digest != source.digest
    assert_has(ip.concat(source.select([0, 1]), source.select([4])), [*SCENES[:2], SCENES[4]])
    small = ip.from_files(paths, fields=lists(), store_size=50)[0]
    np.testing.assert_allclose(small["boxes"], SCENES[0].boxes / 2)
    source[0]["boxes"][:] = 0
    assert_has(source, SCENES)


@pytest.mark.slow
def test_a_hugging_face_data_set():
    import datasets

    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "category": datasets.List(datasets.ClassLabel(names=CLASSES)),
    }
    rows = [
        {
            "image": {"bytes": x.data, "path": None},
            "objects": {"bbox": x.sized.tolist(), "category": x.labels.tolist()},
        }
        for x in SCENES
    ]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(image=datasets.Image(), objects=objects))
    assert_has(ip.as_source(dataset, box_format="xywh"), SCENES)
    reordered = ip.as_source(dataset, box_format="xywh", class_names=CLASSES[::-1])
    assert_has(reordered, [x._replace(labels=2 - x.labels) for x in SCENES], CLASSES[::-1])


def test_classes_that_are_named_by_numbers(tmp_path):
    def xml(scene):
        return voc_xml(scene).replace(b"blue", b"5").replace(b"green", b"20").replace(b"red", b"100")

    root = write_beside(tmp_path / "set", SCENES, "images/{name}.png", "annotations/{name}.xml", xml)
    assert_has(ip.load(root), SCENES, ["5", "20", "100"])
    arrays = {"boxes": [[[1, 1, 4, 4]] * 2], "box_labels": [[1, 2]]}
    source = ip.from_arrays(arrays, class_names=["1", "2", "3"]).with_columns(box_weight=[[0.5, 1]])
    assert source[0]["box_labels"].tolist() == [1, 2]


@pytest.mark.parametrize("form", ["VOC", "YOLO", "COCO", "CSV", "metadata", "Parquet"])
def test_class_names_put_the_classes_in_another_order(form, tmp_path):
    write, options = FORMS[form]
    source = ip.load(write(tmp_path / "set", SCENES), class_names=CLASSES[::-1], **options)
    assert_has(source, [x._replace(labels=2 - x.labels) for x in TRAIN], CLASSES[::-1])


@pytest.mark.parametrize(("form", "file"), [("VOC", "Annotations/s1.xml"), ("CSV", "boxes.csv")])
def test_spellings_of_a_name_are_one_class(form, file, tmp_path):
    root = FORMS[form][0](tmp_path / "set", SCENES)
    name = CLASSES[SCENES[1].labels[0]]
    (root / file).write_text((root / file).read_text().replace(name, name.upper(), 1))
    assert_has(ip.load(root), TRAIN)


@pytest.mark.parametrize("column", ["name", "annotator"])
def test_a_lone_column_is_not_taken_for_the_class_or_dropped(column, tmp_path):
    root = writers.write_csv(tmp_path / "set", SCENES)
    (root / "boxes.csv").write_text((root / "boxes.csv").read_text().replace(",class", f",{column}"))
    assert_has(load_as_advised(root, f"If it is '{column}'"), TRAIN)


def test_photos_that_seem_resized_since_their_boxes_were_drawn(tmp_path):
    def xml(scene):
        return voc_xml(scene).replace(b"<width>0", b"<width>60").replace(b"<height>0", b"<height>50")

    voc = write_beside(tmp_path / "voc", TRAIN, "{name}.png", "{name}.xml", xml)
    table = writers.write_csv(tmp_path / "table", TRAIN)
    header, *lines = (table / "boxes.csv").read_text().splitlines()
    (table / "boxes.csv").write_text("\n".join([f"{header},width,height", *(f"{x},60,50" for x in lines)]))
    for root in (voc, table):
        with pytest.raises(ip.DataError, match="is 120 x 100, but its annotations say 60 x 50"):
            ip.load(root)
        assert_has(load_as_advised(root, "If the boxes fit the photos"), TRAIN)


@pytest.mark.parametrize(
    ("suffix", "content", "box_format"), [("xml", voc_xml, "voc"), ("txt", writers.yolo_text, "yolo")]
)
def test_class_folders_keep_their_labels_beside_a_folder_of_boxes(suffix, content, box_format, tmp_path):
    scenes = [scene._replace(split=("cat", "dog")[n % 2]) for n, scene in enumerate(SCENES)]
    root = write_beside(
        tmp_path / "set", scenes, "images/{split}/{name}.png", "labels/{split}/{name}." + suffix, content
    )
    for options in ({}, {"box_format": ""}):
        assert ip.load(root, **options).info.class_names == ["cat", "dog"]
    assert_has(ip.load(root, box_format=box_format, class_names=CLASSES), SCENES)


def test_empty_text_files_are_not_yolos(tmp_path):
    write_files(tmp_path / "set", {SCENES[0].file: SCENES[0].data, "s0.txt": b""})
    assert list(ip.load(tmp_path / "set").info.fields) == ["image"]


@pytest.mark.parametrize(("old", "new"), [("train/s1.txt", "train/s1.png.txt"), ("val", "valid")])
def test_yolos_misnamed_labels_are_not_taken_for_empty_images(old, new, tmp_path):
    root = write_yolo(tmp_path / "set", SCENES)
    (root / "labels" / old).rename(root / "labels" / new)
    with pytest.raises(ip.DataError, match=rf"labels/{new.partition('/')[0]}(.|\n)*have no file of boxes"):
        ip.load(root)


def test_yolos_yaml_decides_the_splits(tmp_path):
    held_out = [x for x in SCENES if x.split == "val"]
    root = write_yolo(tmp_path / "set", SCENES, more="train: /content/set/images/val\nval: [../images/train]")
    for path in (root, root / "data.yaml"):
        assert_has(ip.load(path), held_out)
        assert_has(ip.load(path, "validation"), TRAIN)
    fold = {
        "fold.yaml": f"names: {CLASSES}\ntrain: a.txt\nval: gone.txt",
        "a.txt": "images/train/s0.png\nimages/val/s2.png",
    }
    write_files(root, {name: text.encode() for name, text in fold.items()})
    with pytest.raises(ip.DataError, match="give different classes or splits"):
        ip.load(root)
    with pytest.raises(ip.DataError, match=r"'gone\.txt' for val, which is not in"):
        ip.load(root / "fold.yaml")
    write_files(root, {"gone.txt": b"images/train/s1.png"})
    assert_has(ip.load(root / "fold.yaml"), [SCENES[0], SCENES[2]])
    other = write_yolo(tmp_path / "other", SCENES, more="train: [images/train, ../set/images/train]")
    with pytest.raises(ip.DataError, match=r"set/images/train' for train, which is not in"):
        ip.load(other / "data.yaml")


def test_torchvisions_targets():
    targets = [{"boxes": x.boxes, "labels": x.labels} for x in SCENES]
    pairs = [(x.image, target) for x, target in zip(SCENES, targets, strict=True)]
    for examples in (pairs, [{"image": image, **target} for image, target in pairs]):
        assert_has(source := ip.as_source(examples, class_names=CLASSES), SCENES)
        assert list(source.info.fields) == ["image", "boxes", "box_labels"]
    source = ip.from_arrays({"boxes": [SCENES[0].boxes], "labels": [SCENES[0].labels]})
    assert source[0]["box_labels"].tolist() == SCENES[0].labels.tolist()


def test_joined_sources_keep_their_category_ids_only_if_they_agree(tmp_path):
    def renumber(content):
        for record in (*content["categories"], *content["annotations"]):
            record["category_id" if "bbox" in record else "id"] += 1

    first = ip.load(write_coco(tmp_path / "a", TRAIN))
    assert list(ip.concat(first, first).info.category_ids) == CATEGORY_IDS
    assert ip.concat(first, ip.load(write_coco(tmp_path / "b", TRAIN, renumber))).info.category_ids is None


def test_padded_arrays_and_other_names():
    boxes, labels = np.tile([1, 1, 4, 4], (2, 3, 1)), np.array([[-1, 1, -1], [0, 0, 1]])
    arrays = {"image": np.zeros((2, 8, 8, 3), np.uint8), "bbox": boxes, "box_labels": labels}
    source = ip.from_arrays(arrays, roles={"bbox": "boxes"})
    assert [own.tolist() for own in source.column("box_labels")] == [[1], [0, 0, 1]]
    nudged = ip.from_arrays(arrays | {"bbox": boxes + 1e-5}, roles={"bbox": "boxes"})
    assert nudged.digest != source.digest


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"boxes": [[[1, 1, 4, 4]]], "box_labels": [[0, 1]]}, "1 boxes, but 2 values in 'box_labels'"),
        ({"boxes": [[[1, 1, 4, 4]] * 2], "box_labels": [["cat", None]]}, "box 1: 'box_labels' has None"),
        ({"boxes": [[[1, 1, 4, 4]] * 2], "box_labels": [["cat", ""]]}, "box 1: 'box_labels' has ''"),
        ({"boxes": [[[1, 1, 4, 4]] * 2], "box_labels": [[np.nan, 0]]}, "box 0: 'box_labels' has nan"),
        ({"boxes": [[[5, 5, 2, 2]]]}, "example 0 .* negative as 'xyxy'"),
        ({"boxes": [[[0.1, 0.1, 0.5, 0.5]]]}, "seem to be fractions"),
        ({"boxes": [[[1, 1, np.nan, 4]]]}, "finite"),
        ({"boxes": [[1, 1, 4, 4]]}, r"shape \(4,\)"),
    ],
)
def test_bad_arrays_are_refused(fields, message):
    with pytest.raises(ip.DataError, match=message):
        ip.from_arrays({"image": np.zeros((1, 8, 8, 3), np.uint8), **fields})


def test_an_archive_and_a_map(tmp_path):
    write_yolo(tmp_path / "set", SCENES)
    assert_has(source := ip.load(shutil.make_archive(str(tmp_path / "all"), "zip", tmp_path, "set")), TRAIN)
    options = {"transform": ip.resize(8), "keep": ["boxes", "box_labels"], "batch_size": 8}
    means = source.map(
        lambda batch: {"mean": batch["image"].mean(axis=(1, 2))}, tmp_path / "means", **options
    )
    assert (
        means[1]["boxes"].tolist() == source[1]["boxes"].tolist()
        and means.info.label_names == source.info.label_names
    )
    with pytest.raises(ValueError, match="would copy the boxes as they are"):
        source.map(lambda batch: {"image": batch["image"]}, tmp_path / "small", **options)


def test_the_coco_sample_is_what_pycocotools_reads(real_data):
    from pycocotools.coco import COCO

    folder = real_data / "coco-sample"
    instances, people = (
        COCO(folder / f"annotations/{x}_val2017.json") for x in ("instances", "person_keypoints")
    )
    source = ip.load(folder)
    assert len(source) == len(instances.imgs) == 50 and sum(map(len, source.column("boxes"))) == 382
    for example in source:
        theirs = instances.imgToAnns[example["image_id"]]
        edges = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in theirs)]
        np.testing.assert_array_equal(example["boxes"], np.float32(edges).reshape(-1, 4))
        names = [source.info.label_names["box_labels"][label] for label in example["box_labels"]]
        assert names == [instances.cats[each["category_id"]]["name"] for each in theirs]
        assert [source.info.category_ids[n] for n in example["box_labels"]] == [
            x["category_id"] for x in theirs
        ]
        assert example["box_crowd"].tolist() == [each["iscrowd"] for each in theirs]
        points = [people.anns[x["id"]]["keypoints"] if x["id"] in people.anns else [0] * 51 for x in theirs]
        assert example["keypoints"].reshape(-1, 51).tolist() == points
    assert sum(own.any(axis=(1, 2)).sum() for own in source.column("keypoints")) == 46


@pytest.mark.slow
@pytest.mark.parametrize("form", ["YOLO", "COCO", "CSV", "metadata", "Parquet"])
def test_bccd_gives_the_same_boxes_from_each_format(form, real_data, tmp_path):
    source = ip.load(real_data / "bccd", "train+validation+test")
    scenes = [
        writers.Scene(f"s{n}", "train", x["image"], x["boxes"].astype(float), x["box_labels"])
        for n, x in enumerate(source)
    ]
    assert len(scenes) == 364 and sum(len(scene.labels) for scene in scenes) == 4888
    write, options = FORMS[form]
    if form == "YOLO":  # Its rule is that a repeated row counts once.
        firsts = [np.sort(np.unique(np.c_[x.boxes, x.labels], axis=0, return_index=True)[1]) for x in scenes]
        expected = [
            x._replace(boxes=x.boxes[n], labels=x.labels[n]) for x, n in zip(scenes, firsts, strict=True)
        ]
    assert_has(ip.load(write(tmp_path / "set", scenes), **options), expected if form == "YOLO" else scenes)


def test_folders_that_yolos_yaml_names_are_splits_and_not_classes(tmp_path):
    days = {"train": "monday", "val": "friday"}
    scenes = [scene._replace(split=days[scene.split]) for scene in SCENES if scene.split in days]
    root = write_yolo(tmp_path / "set", scenes, more="train: images/monday\nval: images/friday")
    assert_has(ip.load(root), TRAIN)
    assert "label" not in ip.load(root, "validation").info.fields


def test_from_files_reads_no_boxes_when_told_not_to(tmp_path):
    paths = sorted(write_yolo(tmp_path / "set", SCENES).glob("images/train/*"))
    source = ip.from_files(paths, fields={"boxes": [[[1, 2, 8, 9]]] * len(paths)}, box_format="")
    assert "box_labels" not in source.info.fields and source[0]["boxes"].tolist() == [[1, 2, 8, 9]]
