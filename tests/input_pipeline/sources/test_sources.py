import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import assert_same, random_images, small_source


def test_indexing():
    source, images = small_source(), random_images(40)
    assert source[3]["label"] == 3 and source[-1]["image"].shape == (8, 8, 3)
    np.testing.assert_array_equal(source[np.array([3, 1])]["image"], images[[3, 1]])
    np.testing.assert_array_equal(source[5:1:-2]["image"], images[5:1:-2])
    assert len(list(source)) == 40 and source.info.num_classes == 4
    with pytest.raises(IndexError, match="40 is outside"):
        source[40]


def test_selections_compose_and_their_digest_ignores_how_they_were_written():
    source = ip.from_arrays({"x": np.arange(100)})
    ways = [
        source.select("[20:30]"),
        source.select("[20%:]").select("[:10]"),
        source.select(np.arange(20, 30)),
        source.select(slice(None, None, -1)).select(list(range(79, 69, -1))),
        source.select(np.arange(100) // 10 == 2),
    ]
    assert all(way.column("x").tolist() == list(range(20, 30)) for way in ways)
    assert len({way.digest for way in ways}) == 1
    assert (
        len({source.digest, ways[0].digest, source.select("[21:31]").digest, source.select([2, 1]).digest})
        == 4
    )


@pytest.mark.parametrize("selection", ["[5:5]", [], slice(3, 1)])
def test_an_empty_selection_is_refused(selection):
    with pytest.raises(ValueError, match="empty"):
        small_source().select("[1:]").select(selection)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.zeros((2, 4, 4, 3))}, "uint8"),
        ({"image": np.zeros((2, 3, 8, 8), np.uint8)}, "channels first"),
        ({"a": [1, 2], "b": [1]}, "lengths"),
        ({"mask": [1]}, "Rename"),
        ({"a": np.broadcast_to(0, (2**31,))}, "at most"),
    ],
)
def test_bad_arrays(arrays, message):
    with pytest.raises(ValueError, match=message):
        ip.from_arrays(arrays)


def test_batches_hold_the_numeric_fields_and_rename_id():
    source = ip.from_arrays(
        {"id": np.arange(8) + 100, "name": list("abcdefgh"), "label": np.ones(8, np.uint8)}
    )
    batch = ip.Loader(source, 8)[0]
    assert set(batch) == {"id", "source_id", "label"} and source[1]["name"] == "b"
    assert (batch["source_id"] == batch["id"] + 100).all()
    assert batch["id"].dtype == batch["label"].dtype == np.int32


def test_an_integer_that_would_wrap_is_refused():
    with pytest.raises(ip.DataError, match="does not fit"):
        ip.Loader(ip.from_arrays({"big": np.full(8, 2**40)}), 8)[0]


def test_as_source_reads_dicts_and_pairs():
    source = small_source()
    for examples in (list(source), [(each["image"], int(each["label"])) for each in source]):
        assert_same(ip.Loader(ip.as_source(examples), 8)[7], ip.Loader(source, 8)[7])


def test_as_source_names_an_example_that_differs():
    source = ip.as_source([{"x": [1, 2]}, {"x": [1, 2, 3]}, {"x": [0.5, 1]}])
    for index in (1, 2):
        with pytest.raises(ip.DataError, match=f"'x' of example {index}"):
            source[index]


def test_a_billion_examples_are_never_scanned():
    class Counting:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return {"x": index}

    numbers = Counting()
    loader = ip.Loader(ip.as_source(numbers).select("[:90%]"), 8)
    batch = loader[10**9]
    assert (batch["x"] == batch["id"]).all() and loader.iterate().get_state()["size"] == 9 * 10**8
    assert numbers.reads < 100


def test_few_shot_picks_what_bit_picks():
    labels = np.random.RandomState(1).randint(0, 5, 200)
    generator = np.random.RandomState(7)
    expected = [generator.choice(np.flatnonzero(labels == c), 3, replace=False) for c in range(5)]
    subset = ip.few_shot(ip.from_arrays({"label": labels, "x": np.arange(200)}), per_class=3, seed=7)
    np.testing.assert_array_equal(subset.column("x"), np.concatenate(expected))


def test_few_shot_names_a_class_that_is_too_small():
    source = ip.from_arrays({"label": [0, 0, 0, 1, 1]}, class_names=["cat", "egret"])
    with pytest.raises(ValueError, match="'egret' has 2 examples"):
        ip.few_shot(source, per_class=3)
