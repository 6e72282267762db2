"""COCO's JSON files of captions."""

import json
import shutil

import pytest

import input_pipeline as ip
from input_pipeline.formats.load import OpenDataset
from tests.helpers import load_as_advised, write_files
from tests.photos import write_photos

IDS = {"train2017": [30, 9, 100], "val2017": [7, 5], "test2017": [2, 1]}
VAL = "annotations/captions_val2017.json"


def content(ids):
    images = [{"id": n, "file_name": f"{n:012}.jpg"} for n in ids]
    annotations = [{"image_id": n, "id": 0, "caption": f"{word} {n} "} for word in ("b", "é") for n in ids]
    return {"info": {}, "images": images, "annotations": annotations}


def write_json(root, name, value, encoding="utf-8"):
    write_files(root, {name: json.dumps(value, ensure_ascii=False).encode(encoding)})


def write_coco(root, names=tuple(IDS), folder="{}"):
    for name in names:
        write_photos(root / folder.format(name), [f"{n:012}.jpg" for n in IDS[name]], IDS[name][0])
        if name != "test2017":
            write_json(root, f"annotations/captions_{name}.json", content(IDS[name]))
            boxes = content(IDS[name]) | {"annotations": [{"image_id": IDS[name][0], "bbox": [0, 0, 1, 1]}]}
            for kind in ("stuff", "panoptic"):
                write_json(root, f"annotations/{kind}_{name}.json", boxes)
    return root


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "coco", ["val2017"])


def assert_has(source, ids):
    ids = sorted(ids)
    assert source.column("image_id").tolist() == ids and "label" not in source.info.fields
    assert source.column("caption").tolist() == [(f"b {n} ", f"é {n} ") for n in ids]
    assert [int(path[-16:-4]) for path in source.paths(slice(None))] == ids


@pytest.mark.parametrize("folder", ["{}", "images/{}", "{0}/{0}"])
def test_the_whole_release(tmp_path, folder):
    root = write_coco(tmp_path / "coco", folder=folder)
    assert sorted(OpenDataset(root).splits) == ["test", "train", "validation"]
    for split, name in (("train", "train2017"), ("validation", "val2017"), ("val2017", "val2017")):
        assert_has(ip.load(root, split), IDS[name])
    assert list(ip.load(root, "test").info.fields) == ["image"]
    write_json(root, "annotations/image_info_test2017.json", {"images": content([2, 1])["images"]})
    assert ip.load(root, "test").column("image_id").tolist() == [1, 2]
    assert_has(ip.load(root / VAL), IDS["val2017"])


def test_one_split_loads_by_default_as_a_folder_a_file_or_an_archive(root, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "all"), "zip", tmp_path, "coco")
    sources = [ip.load(root), ip.load(root, "val"), ip.load(root / VAL, "validation"), ip.load(archive)]
    assert len({source.digest for source in sources}) == 1 and ip.load(root / VAL).info.name == "coco"
    assert_has(sources[0], [5, 7])


def test_archives_that_were_unpacked_into_folders_of_their_own(root):
    (root / "annotations_trainval2017").mkdir()
    (root / "annotations").rename(root / "annotations_trainval2017/annotations")
    assert_has(ip.load(root), [5, 7])


def test_two_years_keep_their_names(root):
    write_photos(root / "val2014", ["000000000003.jpg"])
    write_json(root, "annotations/captions_val2014.json", content([3]))
    assert_has(ip.load(root, "val2014"), [3])
    assert_has(ip.load(root, "val2017"), [5, 7])


def test_a_split_whose_images_were_not_fetched_is_not_made_of_anothers(root, caplog):
    write_json(root, "annotations/captions_train2017.json", content([5, 6]))
    assert_has(ip.load(root, "validation"), [5, 7])
    assert "There is no split for" in caplog.text
    with pytest.raises(ValueError, match="Unknown split 'train'"):
        ip.load(root)
    shutil.rmtree(root / "val2017")
    with pytest.raises(ip.DataError, match="None of the images of"):
        ip.load(root / VAL)


def test_files_of_other_names(tmp_path):
    for split, ids in (("train", [1, 2]), ("valid", [1])):
        write_photos(tmp_path / "set" / split, [f"{n:012}.jpg" for n in ids])
        write_json(tmp_path / "set" / split, "_annotations.coco.json", content(ids))
    assert "/valid/" in ip.load(tmp_path / "set", "validation").paths(0)
    assert_has(ip.load(tmp_path / "set"), [1, 2])


def test_one_file_for_several_split_folders(tmp_path):
    write_photos(tmp_path / "set", ["train/000000000001.jpg", "test/000000000002.jpg"])
    write_json(tmp_path / "set", "captions.json", content([1, 2]))
    assert_has(ip.load(tmp_path / "set"), [1])
    assert_has(ip.load(tmp_path / "set", "test"), [2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_order_of_the_images_and_the_form_of_the_file_do_not_matter(root, encoding):
    digest = ip.load(root).digest
    changed = content([5, 7])
    changed["annotations"][0]["image_id"] = "5"
    changed["images"][1]["id"] = 7.0
    write_json(root, VAL, changed, encoding)
    assert ip.load(root).digest == digest


def test_an_image_without_captions_has_none(root):
    write_json(root, VAL, content([5, 7]) | {"annotations": content([7])["annotations"]})
    assert ip.load(root).column("caption").tolist() == [(), ("b 7 ", "é 7 ")]


def test_a_missing_image_is_a_bad_row(root):
    (root / "val2017/000000000005.jpg").unlink()
    with pytest.raises(ip.DataError, match=r"image 5: there is no file '000000000005\.jpg'"):
        ip.load(root)
    assert_has(ip.load(root, skip_bad_files=True), [7])


def test_files_that_nothing_describes_are_refused(root):
    write_photos(root, ["val2017/000000000008.jpg"])
    write_files(root, {"scores.csv": b"a,b\n1,2\n"})
    with pytest.raises(ip.DataError, match="leaves 2 file"):
        ip.load(root)
    assert_has(load_as_advised(root, "not part of the data"), [5, 7])
    assert_has(ip.load(root / VAL), [5, 7])


def test_captions_of_an_image_that_is_not_listed(root):
    write_json(root, VAL, content([5, 7, 8]) | {"images": content([5, 7])["images"]})
    assert_has(load_as_advised(root, "To go on without them"), [5, 7])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": [{"id": 5}]}, 'Give each an "id" and a "file_name"'),
        ({"images": [{"id": 5, "file_name": name} for name in "ab"]}, "gives the id 5 to both a and b"),
        ({"images": {}}, "is not in COCO's format"),
        ({"annotations": [{"caption": "a"}]}, 'Give each an "image_id"'),
        ({"annotations": [{"image_id": 5, "caption": None}]}, "one string"),
        ({"annotations": []}, "has no captions"),
    ],
)
def test_odd_files_are_refused(root, change, message):
    write_json(root, VAL, content([5, 7]) | change)
    for path in (root, root / VAL):
        with pytest.raises(ip.DataError, match=message):
            ip.load(path)


def test_a_file_that_is_cut_off_or_holds_masks(root):
    (root / VAL).write_bytes((root / VAL).read_bytes()[:70])
    with pytest.raises(ip.DataError, match="is not JSON"):
        ip.load(root)
    with pytest.raises(ip.DataError, match="holds masks, which are not read"):
        ip.load(root / "annotations/stuff_val2017.json")


def test_a_lone_split_cannot_be_both_trained_on_and_scored(root):
    with pytest.raises(ip.DataError, match="has only val2017, which would be both"):
        ip.recipes.split_sources(root, {"train": "train", "test": "val"})
    assert len(ip.recipes.split_sources(root, {"train": "train[:1]", "test": "train[1:]"})["train"]) == 1


def test_recipes_with_text_score_validation_where_the_test_split_has_no_captions(tmp_path):
    root, text = write_coco(tmp_path / "coco"), ip.tokenize(ip.recipes.word_tokenizer())
    for data in (ip.recipes.siglip(root, text, image_size=8), ip.recipes.denoising(root, 8, text=text)):
        assert data.eval("test").source.column("image_id").tolist() == sorted(IDS["val2017"])
