import json
import os
import pickle

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from tests.helpers import load_as_advised, write_files
from tests.photos import write_photos

CLEAN = "file,species\nimages/001.jpg,café\nimages/002.jpg,dog\nimages/010.jpg,café\n"


@pytest.fixture
def root(tmp_path):
    write_photos(tmp_path / "set", [f"images/{n:03}.jpg" for n in (1, 2, 10)])
    return tmp_path / "set"


def loaded(root, text, name="list.csv", **options):
    write_files(root, {name: text.encode() if isinstance(text, str) else text})
    return ip.load(root / name, **options)


def labels(source):
    return source.column("label").tolist()


def with_labels(header, *cells):
    return "".join(f"{a},{b}\n" for a, b in zip(["id", "001", "002", "010"], [header, *cells], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", "\r"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("file,species", "FILE,Species").replace("images/001.jpg", "Images/001.JPG"),
        CLEAN.replace("images/", ""),
        CLEAN.replace("images/", "C:\\Users\\me\\set\\images\\"),
        CLEAN.replace("images/0", "0").replace(".jpg", ""),
        CLEAN.replace("images/00", "").replace("images/0", "").replace(".jpg", ""),
        CLEAN.replace("\n", ",\n\n,,\n"),
        CLEAN.replace("é", "e\u0301", 1),
        CLEAN.replace("010.jpg,café", "010.jpg,Café "),
        CLEAN.partition("\n")[2],
        f"My photos, all of them\n\n{CLEAN.replace(',', ';')}",
        f"sep=,\nGroup,\n{CLEAN}",
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(root, text):
    clean, other = loaded(root, CLEAN), loaded(root, text, "other.CSV")
    assert (other.digest, other.info.class_names, labels(other)) == (clean.digest, ["café", "dog"], [0, 1, 0])
    assert other.paths(2) == str(root / "images/010.jpg")


@pytest.mark.parametrize(
    ("text", "expected", "names"),
    [
        (with_labels("label", 2, "0.0", ""), [2, 0, -1], ["0", "1", "2"]),
        (with_labels("ill", "TRUE", "false", "true"), [1, 0, 1], ["0", "1"]),
        (with_labels("letter", "a", "A", -1), [1, 0, -1], ["A", "a"]),
        (with_labels("age", 1.5, 2, "-3e0"), [1.5, 2, -3], None),
        ("id;age\n1;1.001,5\n2;2\n10;0,25\n", [1001.5, 2, 0.25], None),
        (with_labels("age", "\u22121.5", '"1,234.5"', 3), [-1.5, 1234.5, 3], None),
        (with_labels("pet", "CAT", "cat", "dog"), [0, 0, 1], ["cat", "dog"]),
        (with_labels("Class,age", "b,1", "a,2", "b,3"), [1, 0, 1], ["a", "b"]),
        (with_labels("target,x", "1,3", "#N/A,4", "0,5"), [1, -1, 0], ["0", "1"]),
        (with_labels("label", "1", "NULL", "0"), [1, -1, 0], ["0", "1"]),
        (with_labels("label", 3, 7, 3), [3, 7, 3], list("01234567")),
    ],
)
def test_labels_of_each_kind(root, text, expected, names):
    source = loaded(root, text)
    assert labels(source) == expected and (names is None or source.info.class_names == names)
    assert source.column("label").dtype == (np.int32 if names and np.ndim(expected) == 1 else np.float32)


def test_two_columns_that_could_be_the_label(root):
    text = with_labels("species,Habitat", "cat,sea", "dog,sea", "cat,air")
    with pytest.raises(ip.DataError, match="'species', 'habitat' could be the label"):
        loaded(root, text)
    source = loaded(root, text, label="HABITAT")
    assert labels(source) == [1, 1, 0] and source.column("species", [1, 0]).tolist() == ["dog", "cat"]
    assert "label" not in loaded(root, text, label="").info.fields
    with pytest.raises(ValueError, match="Did you mean 'species'"):
        loaded(root, text, label="specie")


def test_one_photo_for_each_class_is_labelled_but_short_captions_need_a_decision(root):
    write_photos(root, [f"images/{n}.jpg" for n in range(100, 130)])
    rows = "".join(f"{n},n0{n}\n" for n in range(100, 130))
    assert labels(loaded(root, f"id,species\n{rows}")) == list(range(30))
    with pytest.raises(ip.DataError, match="'title' could be the label"):
        loaded(root, "id,title\n" + rows.replace(",", ",view of "))


def test_class_names_set_the_order_and_keep_spellings_apart(root):
    text = with_labels("type", "AA", "Aa", "AA")
    assert labels(loaded(root, text, class_names=["Aa", "AA"])) == [1, 0, 1]
    assert labels(loaded(root, with_labels("label", 30, 7, 30), class_names=[7, 30])) == [1, 0, 1]
    with pytest.raises(ip.DataError, match=r"line 2.*'AA' is not in class_names"):
        loaded(root, text, class_names=["b"])


def test_every_bad_row_is_reported_with_its_line_and_can_be_skipped(root):
    write_files(root, {"images/003.jpg": b"<html>"})
    text = "id,label\n1,0\n\n99,1\n3,1\n2,few\n,1\n10,1,extra\n2,1\n"
    with pytest.raises(ip.DataError, match="5 of 7 rows") as caught:
        loaded(root, text)
    causes = {4: "no file '99'", 5: "web page", 6: "'few'", 7: "has no 'id'", 8: "more cells"}
    for line, (number, cause) in zip(str(caught.value).splitlines()[1:], causes.items(), strict=True):
        assert f"list.csv, line {number}" in line and cause in line
    source = loaded(root, text, skip_bad_files=True)
    assert labels(source) == [0, 1] and len(source.info.skipped) == 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("file,label\n", "has no rows"),
        ("file,label\nelsewhere/1.jpg,a\n", "No column .* names an image"),
        ('file,label\n001.jpg,"a\n002.jpg,b\n', "line 2: .*Close its quotes"),
        ("file,label,Label\n001.jpg,a,b\n", "two columns are called 'label'"),
        (with_labels("age", '"1,5"', '"2,5"', 3), "'1,5', but must be a number"),
        (with_labels("age", 1.5, "nan", 3), "line 3.*must be a number"),
    ],
)
def test_a_table_that_cannot_be_used(root, text, message):
    with pytest.raises(ip.DataError, match=message):
        loaded(root, text)


def test_a_photo_is_never_taken_from_another_split_or_from_the_masks(tmp_path):
    write_photos(
        tmp_path, ["train/1.jpg", "test/1.jpg", "test/2.jpg", "train_masks/1.png", "train_masks/3.png"]
    )
    source = loaded(tmp_path, "id,label\n1,0\n2,1\n3,1\n", "train.csv", skip_bad_files=True)
    assert source.paths(slice(None)) == [str(tmp_path / "train/1.jpg")]
    write_photos(tmp_path / "two", ["a/1.jpg", "b/1.jpg"])
    with pytest.raises(ip.DataError, match=r"could mean .*/1\.jpg or .*/1\.jpg"):
        loaded(tmp_path / "two", "id,label\n1,0\n")


def test_a_competitions_folder(tmp_path):
    write_photos(
        root := tmp_path / "set/wrapper", ["train_images/a.jpg", "train_images/b.jpg", "test_images/c.jpg"]
    )
    lists = {"train.csv": b"id,breed\na,pug\nb,collie\n", "sample_submission.csv": b"id,breed\nc,pug\n"}
    write_files(root, lists)
    assert labels(ip.load(tmp_path / "set")) == [1, 0]
    assert list(ip.load(tmp_path / "set", "test").info.fields) == ["image"]
    write_files(root, {"breeds.csv": b"breed,legs\npug,4\n"})
    assert labels(load_as_advised(tmp_path / "set", "not part of the data")) == [1, 0]


def test_splits_from_files_or_a_column_number_their_classes_as_train_does(root):
    rows = "id,label,split\n1,dog,train\n2,cat,Train\n10,dog,valid\n"
    assert labels(loaded(root, rows, "all.tsv", split="val")) == [1]
    (root / "all.tsv").unlink()
    write_files(root, {"train.csv": b"id,label\n1,dog\n2,cat\n", "test.csv": b"id,label\n10,dog\n1,ant\n"})
    assert (labels(test := ip.load(root, "test")), test.info.class_names) == ([1, 2], ["cat", "dog", "ant"])
    assert len(ip.load(root / "test.csv")) == len(ip.load(root / "test.csv", "test")) == 2


def test_metadata_in_split_folders_keeps_the_class_folders_and_gives_captions(tmp_path):
    names = ["dog/a.jpg", "cat/b.jpg"]
    for split in ("train", "test"):
        write_photos(tmp_path / "set" / split, names)
        rows = (json.dumps({"file_name": name, "Text": f"=a {name} \u2028"}) + "\n" for name in names)
        write_files(tmp_path / "set" / split, {"metadata.jsonl": "".join(rows).encode()})
    source = ip.load(tmp_path / "set", "test")
    batch = ip.Loader(source, 8, transform=ip.resize(8))[0]
    assert set(batch) == {"image", "label", "id"}
    found = [path.partition("test/")[2] for path in source.paths(batch["id"])]
    assert batch["label"].tolist() == [int(name == "dog/a.jpg") for name in found]
    assert source.column("text", batch["id"]).tolist() == [f"=a {name} \u2028" for name in found]
    with pytest.raises(ValueError, match="marks padding"):
        source.column("text", [0, -1])


def test_json_lines_with_lists_of_string_labels_and_a_bad_line(root):
    text = '{"image": 1, "labels": ["b", "a"], "id": 12345678901}\n{oops\n{"image": 2, "labels": []}\n'
    with pytest.raises(ip.DataError, match="line 2: each line must be one JSON object"):
        loaded(root, text, "a.jsonl")
    source = loaded(root, text, "a.jsonl", skip_bad_files=True)
    assert labels(source) == [[1, 1], [0, 0]] and source.column("source_id").tolist() == ["12345678901", ""]


def test_a_changed_table_or_photo_is_prepared_again(root):
    first = loaded(root, CLEAN).digest
    write_photos(root, ["x.jpg", "y.jpg", "images/001.jpg"])
    assert ip.load(root / "list.csv").digest != first
    assert labels(loaded(root, CLEAN.replace("dog", "ant"))) == [1, 0, 1]


def test_a_table_beside_class_folders_decides_only_if_it_names_a_label(tmp_path):
    write_photos(root := tmp_path / "set", ["a/1.jpg", "b/2.jpg"])
    write_files(root, {"labels.csv": b"id,kind\n1,x\n2,y\n"})
    assert load_as_advised(root, "are the folders").info.class_names == ["a", "b"]
    assert load_as_advised(root, "are 'kind'").info.class_names == ["x", "y"]
    write_files(root, {"labels.csv": b"id,label\n1,x\n2,y\n"})
    assert ip.load(root).info.class_names == ["x", "y"]


def test_tables_of_paths_give_the_splits_and_class_folders_the_labels(tmp_path):
    write_photos(root := tmp_path / "set", ["a/1.jpg", "b/2.jpg", "b/3.jpg"])
    write_files(root, {"train.csv": b"image\nb/2.jpg\na/1.jpg\n"})
    with pytest.raises(ip.DataError, match=r"3\.jpg"):
        ip.load(root)
    write_files(root, {"test.csv": b"image\nb/3.jpg\n"})
    assert (labels(ip.load(root)), labels(ip.load(root, "test"))) == ([1, 0], [1])


@pytest.mark.parametrize(
    "text",
    [
        "file_name,photographer\ntrain/a/1.jpg,Ann\ntrain/b/gone.jpg,Bo\n",
        "file_name,label,photographer\ntrain/a/1.jpg,a,Ann\ntrain/b/2.jpg,b,\ntest/b/4.jpg,b,\n",
        "file_name,label,photographer\ntrain/a/1.jpg,0,Ann\ntrain/b/2.jpg,1,\n",
    ],
)
def test_metadata_with_no_new_labels_leaves_class_folders_and_their_positions_as_they_were(tmp_path, text):
    write_photos(
        root := tmp_path / "set", ["train/a/1.jpg", "train/b/2.jpg", "train/b/3.jpg", "test/b/4.jpg"]
    )
    before = ip.load(root)
    write_files(root, {"metadata.csv": text.encode()})
    after = pickle.loads(pickle.dumps(ip.load(root)))
    assert (after.digest, labels(after)) == (before.digest, labels(before))
    expected = ["Ann" * path.endswith("1.jpg") for path in after.paths(slice(None))]
    assert after.column("photographer").tolist() == expected


def test_metadata_with_other_labels_must_name_every_photo(tmp_path):
    write_photos(root := tmp_path / "set", ["a/1.jpg", "b/2.jpg", "b/3.jpg"])
    write_files(root, {"metadata.csv": b"file_name,label\nb/2.jpg,x\na/1.jpg,y\n"})
    assert load_as_advised(root, "not part of the data").info.class_names == ["x", "y"]


@pytest.mark.parametrize(
    ("photos", "text"),
    [
        (["train/1.jpg", "train/2.jpg", "test/3.jpg"], "id,label\n3,b\n1,a\n2,b\n"),
        (["train/1.jpg", "train/2.jpg", "test/1.jpg"], "id,label,split\n1,b,test\n1,a,train\n2,b,train\n"),
    ],
)
@pytest.mark.parametrize("name", ["", "labels.csv"])
def test_one_table_over_split_folders_keeps_them_apart(tmp_path, photos, text, name):
    write_photos(root := tmp_path / "set", photos)
    write_files(root, {"labels.csv": text.encode()})
    source = ip.load(root / name, "train+test")
    assert source.paths(slice(None)) == [str(root / photo) for photo in photos] and labels(source) == [
        0,
        1,
        1,
    ]


def test_a_column_that_only_says_where_rows_come_from_is_no_split(root):
    assert len(loaded(root, with_labels("label,dataset", "0,coco_train", "1,laion", "0,laion"))) == 3


def test_a_column_is_named_in_any_letter_case(root):
    assert labels(loaded(root, with_labels("ShapeId,x", "1,5", "0,6", "1,7"), label="ShapeId")) == [1, 0, 1]


@pytest.mark.parametrize(
    ("header", "cells", "choice", "expected"),
    [
        ("label", (-1, 1, 1), "two classes", [0, 1, 1]),
        ("label", (-1, 1, 1), "means no label", [-1, 1, 1]),
        ("label", ("rust", "scab", "scab rust"), "is several", [[1, 0], [0, 1], [1, 1]]),
        ("label", ("rust", "scab", "scab rust"), "is one", [0, 1, 2]),
        ("label", ("Mass|Edema", "No Finding", "Mass"), "is several", [[1, 1, 0], [0, 0, 1], [0, 1, 0]]),
        ("label", ("16 0", "7", "0"), "is several", [[1, 0, 1], [0, 1, 0], [1, 0, 0]]),
        ("label", ("EU", "NA", "AS"), "a missing value", [1, -1, 0]),
        ("label", ("EU", "NA", "AS"), "is a class", [1, 2, 0]),
        ("label", ("AA", "Aa", "aa"), "different classes", [0, 1, 2]),
        ("category_id", (50_000, 50_000, 50_000), "ids of classes", [0, 0, 0]),
        ("year", (2020, 2020, 2020), "regression targets", [2020, 2020, 2020]),
        ("rust,scab", ("1,0", "0,1", "1,1"), "row of numbers", [[1, 0], [0, 1], [1, 1]]),
        ("status,camera", ("ok,A", "bad,B", "ok,C"), "is 'status'", [1, 0, 1]),
        ("label,class", ("b,x", "a,y", "b,z"), "is 'class'", [0, 1, 2]),
        ("ill,predicted_class", ("1,x", "0,y", "1,z"), "is 'ill'", [1, 0, 1]),
    ],
)
def test_labels_that_could_mean_two_things_are_refused_with_a_call_for_each(
    root, header, cells, choice, expected
):
    write_files(root, {"list.csv": with_labels(header, *cells).encode()})
    assert labels(load_as_advised(root / "list.csv", choice)) == expected


@pytest.mark.parametrize("header", ["caption", "caption,width,url"])
def test_a_table_with_no_candidate_has_no_label(root, header):
    rows = [",".join([text, "640", "u"][: header.count(",") + 1]) for text in ("a cat", "a dog", "a cat")]
    assert "label" not in loaded(root, with_labels(header, *rows)).info.fields


@pytest.mark.parametrize(
    ("column", "kept", "held", "split"),
    [
        ("is_valid", "False", "True", "validation"),
        ("is_train", "1", "0", "test"),
        ("Usage", "Training", "PublicTest", "test"),
        ("anything", "TRAIN", "test", "test"),
    ],
)
def test_a_split_column_is_obeyed_unless_it_is_declined(root, column, kept, held, split):
    text = with_labels(f"ill,{column}", f"1,{kept}", f"0,{held}", f"0,{kept}")
    assert (labels(loaded(root, text)), labels(loaded(root, text, split=split))) == ([1, 0], [0])
    assert len(loaded(root, text, splits="", label="ill")) == 3


def test_a_split_column_of_numbers_is_refused(root):
    write_files(root, {"list.csv": with_labels("label,partition", "a,0", "b,0", "a,2").encode()})
    assert len(load_as_advised(root / "list.csv", "a split of each name")) == 2


def test_tables_loaded_one_by_one_number_their_classes_alike(root):
    write_files(root, {"train.csv": with_labels("label", "ant", "bee", "cat").encode()})
    assert labels(loaded(root, "id,class\n2,cat\n10,bee\n", "test.csv")) == [2, 1]
    assert labels(ip.load(root, "test")) == [2, 1]
    write_files(root, {"test.csv": b"id,kind\n2,cat\n"})
    with pytest.raises(ip.DataError, match="lacks the label column 'label', but has 'kind'"):
        ip.load(root, "test")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["niño", "señal"]),
        ("cp1252", ["Größe", "pêche"]),
        ("cp1251", ["кошка", "собака"]),
        ("gbk", ["苹果", "香蕉"]),
        ("utf-8", ["狗", "猫"]),
    ],
)
def test_text_in_a_code_page(root, encoding, names):
    data = with_labels("label", *names, names[0]).encode(encoding)
    assert {*loaded(root, data).info.class_names} == {*names}


def test_encoding_overrides_the_choice(root):
    data = with_labels("label", "żółw", "łoś", "łoś").encode("cp1250")
    assert {*loaded(root, data, encoding="cp1250").info.class_names} == {"żółw", "łoś"}
    with pytest.raises(ip.DataError, match="not text in utf-8"):
        loaded(root, data, encoding="utf8")


def test_a_table_separated_by_spaces_and_a_missing_value_among_numbers(root):
    assert labels(loaded(root, "images/001.jpg  0.5   \nimages/002.jpg  1\n", "list.txt")) == [0.5, 1]
    weights = loaded(root, with_labels("label,weight", "0,1.5", "1,n/a", "1,2")).column("weight")
    np.testing.assert_array_equal(weights, [1.5, np.nan, 2])


def test_a_table_finds_photos_in_a_folder_beside_its_own(root):
    assert labels(loaded(root, "Filename,Label\n001.jpg,2\n002.jpg,0\n", "labels/train_subset0.csv")) == [
        2,
        0,
    ]


@pytest.mark.parametrize("start", ["{}/", "/elsewhere/", ""])
def test_a_missing_photo_is_not_replaced_by_another_of_the_same_name(tmp_path, start):
    write_photos(root := tmp_path / "a/set", ["cat/1.png", "1.png", "../dog/1.png"])
    with pytest.raises(ip.DataError, match=r"no file .*dog/1\.png"):
        loaded(root, "image,label\n{0}cat/1.png,cat\n{0}dog/1.png,dog\n".format(start.format(root)))


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(root):
    assert labels(loaded(root, with_labels("label", 0, 1, 1))) == [0, 1, 1]
    before = (root / "list.csv").stat()
    write_files(root, {"list.csv": with_labels("label", 0, 1, 0).encode()})
    os.utime(root / "list.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert labels(ip.load(root / "list.csv")) == [0, 1, 0]


def test_a_photo_that_many_rows_name_is_stored_once(root, tmp_path):
    write_files(root, {"images/bad.jpg": b"no photo"})
    text = "id,label\n" + "".join(f"{name},{n}\n" for n in range(20) for name in ("001", "002", "bad"))
    source = pickle.loads(pickle.dumps(loaded(root, text, skip_bad_files=True)))
    assert len(source) == 40 and source.paths(39) == str(root / "images/002.jpg")
    np.testing.assert_array_equal(source[39]["image"], source[1]["image"])
    stored = sum(file.stat().st_size for file in source.info.store.glob("*.bin"))
    assert stored < 6 * sum(file.stat().st_size for file in (root / "images").iterdir())
    main(["prepare", str(root / "list.csv"), "--skip-bad-files", "--out", str(tmp_path / "copies")])
    assert ip.load(tmp_path / "copies").digest == source.digest


def test_a_held_out_split_has_the_kind_of_label_that_train_has(root):
    write_files(root, {"train.csv": b"id,label\n1,1\n2,2\n", "test.csv": b"id,label\n10,2.5\n"})
    with pytest.raises(ip.DataError, match=r"'2\.5' is not a class's number"):
        ip.load(root, "test")
    write_files(root, {"train.csv": b"id,label\n1,1.5\n2,2\n", "test.csv": b"id,label\n10,2\n"})
    assert ip.load(root, "test").column("label").dtype == np.float32


def test_captions_between_tabs_and_large_numbers_with_a_missing_value_keep_their_text(root):
    text = 'id\tlabel\ttext\tvisit\n1\t0\t"Sunset" at sea\t20240003\n2\t1\tplain\t\n'
    source = loaded(root, text, "a.tsv")
    assert (source[0]["text"], source.column("visit").tolist()) == ('"Sunset" at sea', ["20240003", ""])


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("is_valid", "N", "Y"),
        ("is_training_image", 1, 0),
        ("is_holdout", "F", "T"),
        ("split", "train", "holdout"),
    ],
)
def test_held_out_rows_however_a_column_marks_them(root, column, train, test):
    text = with_labels(f"label,{column}", f"a,{train}", f"b,{train}", f"a,{test}")
    assert labels(loaded(root, text)) == [0, 1]


@pytest.mark.parametrize("spelling", ["Train ", "train.", "\uff54rain"])
def test_a_split_that_is_spelt_in_two_ways(root, spelling):
    assert len(loaded(root, with_labels("label,split", f"a,{spelling}", "b,train", "a,test"))) == 2


@pytest.mark.parametrize("column", ["train", "for_training", "UsedInTraining"])
def test_a_column_called_train_needs_a_decision(root, column):
    write_files(root, {"list.csv": with_labels(f"label,{column}", "a,True", "b,True", "a,False").encode()})
    assert len(load_as_advised(root, "If it does not")) == 3
    assert len(ip.load(root, splits=column)) == 2


@pytest.mark.parametrize("header", [",file", "fold,file"])
def test_an_index_or_a_fold_is_no_label(root, header):
    source = loaded(root, f"{header}\n0,001.jpg\n1,002.jpg\n2,010.jpg\n")
    assert len(source) == 3 and "label" not in source.info.fields


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1253", ["γάτα", "σκύλος"]), ("cp1255", ["חתול", "כלב"]), ("big5", ["小狗", "貓咪"])],
)
def test_the_code_pages_of_other_scripts(root, encoding, names):
    assert loaded(root, with_labels("label", *names, names[0]).encode(encoding)).info.class_names == names
