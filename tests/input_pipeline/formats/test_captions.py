"""Captions in tables, in WebDataset and in text files."""

import csv
import io
import json
import pickle

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from tests.helpers import load_as_advised, random_images, write_files
from tests.input_pipeline.formats.test_tables import JPEGS, write_shard, write_table
from tests.photos import write_photos

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
CAPTIONS = [("A dog, running.", 'It\'s a "dog"'), ("Un café",), ("Two cats", "Cats", "Pets")]
ROWS = [(name, n, text) for name, own in zip(NAMES, CAPTIONS, strict=True) for n, text in enumerate(own)]


@pytest.fixture
def root(tmp_path):
    write_photos(tmp_path / "set/Images", NAMES)
    return tmp_path / "set"


def write_csv(file, header, rows):
    csv.writer(text := io.StringIO()).writerows([header.split(","), *rows])
    file.write_bytes(text.getvalue().encode())
    return file


def captions(source):
    return source.column("caption").tolist()


def by_name(source):
    names = (path.rpartition("/")[2] for path in source.paths(slice(None)))
    return [texts for _, texts in sorted(zip(names, captions(source), strict=True))]


@pytest.mark.parametrize("column", ["caption", "Captions", "text"])
@pytest.mark.parametrize("form", ["jsonl", "paths", "images", "json", "python", "numpy"])
def test_a_column_of_lists(root, form, column):
    lists = list(map(list, CAPTIONS))
    if form == "jsonl":
        cells = [lists[0], lists[1][0], lists[2]]
        rows = (json.dumps({"file_name": x, column: y}) for x, y in zip(NAMES, cells, strict=True))
        (file := root / "metadata.jsonl").write_text("\n".join(rows))
    elif form in ("paths", "images"):
        file = write_table(
            root / "a.parquet", image=NAMES if form == "paths" else JPEGS[:3], **{column: lists}
        )
    else:
        write = {"json": json.dumps, "python": repr, "numpy": lambda texts: str(np.array(texts, object))}[
            form
        ]
        file = write_csv(root / "a.csv", f"image,{column}", zip(NAMES, map(write, lists), strict=True))
    source = ip.load(file)
    assert captions(source) == CAPTIONS and "label" not in source.info.fields


def test_missing_captions_are_left_out_of_a_list(tmp_path):
    file = write_table(tmp_path / "a.parquet", image=JPEGS, caption=[None, [], ["", None, "a"], ["b"]])
    assert captions(ip.load(file)) == [(), (), ("a",), ("b",)]


def test_a_series_of_columns(root):
    rows = [(name, *own, "", "")[:4] for name, own in zip(NAMES, CAPTIONS, strict=True)]
    file = write_csv(root / "a.csv", "image,caption_1,caption_2,caption_10", rows)
    assert captions(ip.load(file)) == CAPTIONS
    assert captions(ip.load(file, caption="caption_10,caption_2"))[2] == ("Pets", "Cats")


def test_flickr8k(root):
    rows = sorted(ROWS, key=lambda row: row[1])  # An image's rows need not be together.
    write_csv(root / "captions.txt", "image,caption", [(name, text) for name, _, text in rows])
    for source in (ip.load(root), pickle.loads(pickle.dumps(ip.load(root / "captions.txt")))):
        assert by_name(source) == captions(source) == CAPTIONS
    assert captions(ip.load(root, caption="")) == [text for *_, text in rows]


def test_flickr30k(root):
    rows = [*ROWS, ("b.jpg", 1, '" Stop " , says a sign , in red .')]
    lines = ["image_name| comment_number| comment", *("| ".join(map(str, row)) for row in rows)]
    (root / "results.csv").write_text("\n".join(lines), "utf-8")
    source = ip.load(root)
    assert captions(source) == [CAPTIONS[0], ("Un café", rows[-1][2]), CAPTIONS[2]]
    assert "label" not in source.info.fields and source.column("comment").tolist() == captions(source)


def test_rows_are_joined_across_batches_and_within_each_split(root, monkeypatch):
    monkeypatch.setattr("input_pipeline.formats.tables.table.ROWS_PER_BATCH", 1)
    rows = [
        (n, name, text, name[0], "test" if name == "b.jpg" else "train")
        for n, (name, _, text) in enumerate(ROWS)
    ]
    file = write_csv(root / "a.csv", "id,image,caption,label,split", rows)
    source = ip.load(file, "train+test")
    assert captions(source) == [CAPTIONS[0], CAPTIONS[2], CAPTIONS[1]]
    assert source.column("label").tolist() == [0, 1, 2]


def test_parquet_with_a_copy_of_the_image_for_each_caption(tmp_path):
    images, texts = [JPEGS[NAMES.index(name)] for name, *_ in ROWS], [text for *_, text in ROWS]
    source = ip.load(write_table(tmp_path / "a.parquet", image=images, caption=texts))
    assert captions(source) == CAPTIONS and [len(x) for x in source[:]["image"]] == [40, 41, 42]
    by_accident = write_table(tmp_path / "b.parquet", image=[*JPEGS, JPEGS[0]], caption=texts[:5])
    assert captions(ip.load(by_accident)) == texts[:5]


def test_rows_that_differ_in_more_than_their_captions_stay_apart(root):
    file = write_csv(root / "a.csv", "image,left,text", ROWS)
    source = ip.load(file, label="")
    assert captions(source) == [text for *_, text in ROWS]
    assert (
        source.digest
        == ip.load(file, label="", caption="").digest
        == pickle.loads(pickle.dumps(source)).digest
    )
    repeated = write_csv(root / "b.csv", "image,caption", [("a.jpg", "a dog")] * 2)
    assert captions(ip.load(repeated)) == ["a dog"] * 2


def test_a_missing_image_among_joined_rows(root):
    (root / "Images/b.jpg").unlink()
    file = write_csv(root / "a.csv", "image,caption_id,caption", ROWS)
    with pytest.raises(ip.DataError, match=r"line 4: there is no file 'b\.jpg'"):
        ip.load(file)
    assert captions(ip.load(file, skip_bad_files=True)) == CAPTIONS[::2]


def test_the_digest_covers_the_captions_but_not_a_second_name_for_them(tmp_path):
    def digest(texts, **options):
        return ip.load(write_table(tmp_path / "a.parquet", image=JPEGS[:1], **texts), **options).digest

    assert digest({"text": ["a"]}) == digest({"text": ["a"]}, caption="") != digest({"text": ["b"]})
    assert digest({"captions": [["a"]]}) != digest({"captions": [["b"]]})
    assert digest({"captions": [["a"]]}, caption="") == digest({})
    both = {"text": ["a"], "prompt": ["b"]}
    assert digest(both, caption="text") != digest(both, caption="prompt")


def test_naming_the_column(tmp_path):
    columns = {"image": JPEGS[:1], "text": ["a"], "prompt": ["b"]}
    assert "caption" not in ip.load(write_table(tmp_path / "a.parquet", **columns)).info.fields
    file = write_table(tmp_path / "b.parquet", **columns, caption=["c"], title=["d"], box=[[1, 2]])
    example = ip.load(file, caption="Title", label="")[0]
    assert (example["caption"], example["source_caption"], example["title"]) == ("d", "c", "d")
    with pytest.raises(ValueError, match="Unknown caption column 'titel'"):
        ip.load(file, caption="titel", label="")
    with pytest.raises(ip.DataError, match="neither strings nor lists of strings"):
        ip.load(file, caption="box", label="")
    with pytest.raises(ValueError, match="caption is for your own files"):
        ip.load("mnist", caption="text")


def test_phrases_that_may_be_labels_or_captions(tmp_path):
    titles = [f"view {n}" for n in range(20)]
    file = write_table(tmp_path / "a.parquet", image=JPEGS * 5, title=titles)
    with pytest.raises(ip.DataError, match=r"If 'title' holds captions: .*caption='title'"):
        ip.load(file)


def test_lists_of_sentences_are_not_sets_of_classes(tmp_path):
    lists = [["a dog runs on the grass"], ["a cat sleeps on a sofa"]]
    source = ip.load(write_table(tmp_path / "a.parquet", image=JPEGS[:2], sentences=lists))
    assert "label" not in source.info.fields and captions(source) == list(map(tuple, lists))


def test_lists_in_the_metadata_of_class_folders(tmp_path):
    names = ["cat/a.jpg", "dog/b.jpg", "dog/c.jpg"]
    write_photos(tmp_path / "set", names)
    rows = (json.dumps({"file_name": x, "caption": y}) for x, y in zip(names, CAPTIONS, strict=True))
    (tmp_path / "set/metadata.jsonl").write_text("\n".join(rows))
    source = ip.load(tmp_path / "set")
    assert by_name(source) == CAPTIONS and source.info.class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("member", "write"),
    [
        ("json", lambda texts: {"captions": texts}),
        ("json", lambda texts: {"caption": texts if len(texts) > 1 else texts[0]}),
        ("captions.json", list),
    ],
)
@pytest.mark.parametrize("per_batch", [1, 256])
def test_webdataset_with_lists(tmp_path, monkeypatch, member, write, per_batch):
    monkeypatch.setattr("input_pipeline.formats.webdataset._SAMPLES_PER_BATCH", per_batch)
    source = ip.load(write_shard(tmp_path / "0.tar", [{"jpg": JPEGS[0], member: write(x)} for x in CAPTIONS]))
    assert captions(source) == CAPTIONS and "label" not in source.info.fields


def test_webdataset_with_text(tmp_path):
    texts = ["\n".join(own) for own in CAPTIONS]
    file = write_shard(tmp_path / "0.tar.gz", [{"jpg": JPEGS[0], "txt": text} for text in texts])
    assert captions(ip.load(file)) == ip.load(file).column("txt").tolist() == texts
    assert captions(ip.load(file, caption_lines=True)) == CAPTIONS


def test_a_text_file_is_one_caption_unless_each_line_is_said_to_be(root, tmp_path):
    with pytest.raises(ValueError, match="caption_lines is for captions"):
        ip.load(root, caption_lines=True)
    write_files(root / "Images", {"a.txt": b"one \r\n\r\ntwo\r\n", "b.txt": b"three\n"})
    assert by_name(ip.load(root)) == ["one \r\n\r\ntwo", "three", ""]
    main(["prepare", str(root), "--caption-lines", "--out", str(tmp_path / "out")])
    assert by_name(ip.load(tmp_path / "out")) == [("one", "two"), ("three",), ()]


def test_arrays_of_strings(tmp_path):
    np.savez(tmp_path / "a.npz", images=random_images(2), captions=[["a", "b"], ["c", ""]])
    assert captions(load_as_advised(tmp_path / "a.npz")) == [("a", "b"), ("c",)]


def test_a_column_named_like_a_counter_is_the_label_where_there_is_no_text(tmp_path):
    write_photos(tmp_path, ["a.jpg", "b.jpg"])
    (tmp_path / "rows.csv").write_text("image,sentence_id\na.jpg,0\nb.jpg,1\n")
    assert ip.load(tmp_path / "rows.csv").column("label").tolist() == [0, 1]
