"""Fields that have several texts for each example."""

import copy
import json
import pickle

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.schema import TextListField
from tests.helpers import random_images
from tests.photos import write_classes

CAPTIONS = [("a dog", "ein Hund"), ("",), (), ("犬\n🐕", "nul\0", "\udcff\xff"), ("one",), ("x", "x")]


def captioned(captions=CAPTIONS):
    return ip.from_arrays({"image": random_images(len(captions)), "caption": captions})


def assert_has(source, captions):
    assert type(source.info.fields["caption"]) is TextListField
    column = source.column("caption")
    assert column.shape == (len(captions),) and column.tolist() == list(captions)
    assert source[0]["caption"] == captions[0] and all(type(x) is str for row in column for x in row)
    assert source.read(np.zeros(0, int), ["caption"])["caption"].shape == (0,)


def objects(values):
    return np.fromiter(values, object)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (CAPTIONS, CAPTIONS),
        ([["a", "b"], ["c", "d"]], [("a", "b"), ("c", "d")]),
        (np.array([["a", "b"], ["c", "d"]]), [("a", "b"), ("c", "d")]),
        (np.array([["a", "b"], ["c", "d"]], object), [("a", "b"), ("c", "d")]),
        (["ab", ["c", "d"]], [("ab",), ("c", "d")]),
        ([[], ["c"]], [(), ("c",)]),
        ([[], []], [(), ()]),
        (objects([np.array(["a", "b"]), np.array(["c"], object)]), [("a", "b"), ("c",)]),
    ],
)
def test_every_way_to_give_them(given, expected):
    assert_has(captioned(given), expected)
    assert captioned(given).digest == captioned(copy.deepcopy(given)).digest
    assert_has(ip.as_source([{"caption": each} for each in given]), expected)


@pytest.mark.parametrize("bad", [None, float("nan"), ["a", None], [["a"]], 3])
def test_anything_else_among_them_is_refused(bad):
    with pytest.raises(ip.DataError, match="'caption' holds lists of strings, but one example has"):
        captioned([["a"], bad])


def test_an_object_that_turns_to_lists_late_is_told_what_to_return():
    class Examples:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return {"caption": ["a", "b"] if index == 1 else "a"}

    with pytest.raises(ip.DataError, match="Return a list for every example"):
        ip.as_source(Examples())[1]


def test_string_labels_in_a_column_are_still_classes():
    assert ip.from_arrays({"label": [["cat"], ["dog"]]}).info.class_names == ["cat", "dog"]


def test_the_digest_tells_where_each_text_ends():
    groupings = [[["a", "b"], ["c"]], [["a"], ["b", "c"]], [["ab"], ["c"]], [["a", "b", ""], ["c"]]]
    assert len({captioned(each).digest for each in groupings}) == len(groupings)


def test_they_survive_selecting_saving_and_pickling(tmp_path):
    source = captioned()
    source.save(tmp_path / "all")
    loaded = ip.load(tmp_path / "all")
    for each in (loaded, pickle.loads(pickle.dumps(loaded)), pickle.loads(pickle.dumps(source))):
        assert_has(each, CAPTIONS)
        assert_has(each.select([3, 2, 0, 0]), [CAPTIONS[n] for n in (3, 2, 0, 0)])
        assert each.digest == source.digest
    source.select([2]).save(tmp_path / "none")
    assert_has(ip.load(tmp_path / "none"), [()])


def test_only_a_store_that_needs_version_3_has_it(tmp_path):
    for version, captions in ((2, ["a", "é"]), (2, objects(["a", "é"])), (3, [["a"], ["é"]])):
        captioned(captions).save(tmp_path / "store")
        assert json.loads((tmp_path / "store/manifest.json").read_text())["version"] == version
        assert np.ravel(ip.load(tmp_path / "store")[1]["caption"]) == ["é"]


def test_they_stream_from_a_bucket(server):
    captioned(CAPTIONS * 50).save(server.folder / "b/set")
    assert_has(ip.load("gs://b/set", cache_limit=0), CAPTIONS * 50)


def test_they_join_single_texts(tmp_path):
    for single in (["one", "two"], objects(["one", "two"])):
        assert_has(ip.concat(captioned(single), captioned()), [("one",), ("two",), *CAPTIONS])
    joined = ip.concat(ip.concat(captioned(), captioned(["one"])), captioned(["two"]))
    joined.select([7, 6]).save(tmp_path / "store")
    assert_has(ip.load(tmp_path / "store"), [("two",), ("one",)])
    with pytest.raises(ip.DataError, match="whose fields differ"):
        ip.concat(captioned(), captioned([1, 2]))


def test_they_go_beside_files(tmp_path):
    write_classes(tmp_path / "photos")
    paths = sorted(path for path in (tmp_path / "photos").rglob("*") if path.is_file())[:2]
    assert_has(ip.from_files(paths, fields={"caption": [["a", "b"], "c"]}), [("a", "b"), ("c",)])


def test_map_numpy_sees_a_tuple():
    count = ip.map_numpy(lambda example, _: example | {"count": len(example["caption"])}, name="count")
    batch = next(iter(ip.eval_batches(captioned(), 8, transform=count)))
    assert batch["count"][:6].tolist() == list(map(len, CAPTIONS))


def test_a_notebook_shows_the_first_and_counts_the_rest():
    html = captioned()._repr_html_()
    assert all(text in html for text in ("caption str (any,)", "a dog", "and 1 more", "no text"))
