import pickle

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.hashing import digest_of
from tests.helpers import assert_same, random_images, small_source
from tests.photos import write_classes


def test_concat_numbers_its_parts_and_keeps_what_all_have(caplog):
    first = small_source(5)
    extra = {"label": np.arange(3, dtype=np.uint8), "name": [*"abc"]}
    second = ip.from_arrays({"image": first[:3]["image"], **extra})
    both = ip.concat(first, second)
    assert both.column("part").tolist() == [0] * 5 + [1] * 3 and "have: name" in caplog.text
    assert_same(both[[6, 0]], {name: rows[[6, 0]] for name, rows in both[:].items()})
    assert both[6]["label"] == 1 and both[[6]]["label"].dtype == both.info.fields["label"].dtype
    assert next(iter(ip.eval_batches(both, 8)))["part"].tolist() == [0] * 5 + [1] * 3
    assert ip.concat(both, first).column("part").tolist() == [0] * 8 + [1] * 5
    assert len({both.digest, ip.concat(second, first).digest, ip.concat(first).digest, first.digest}) == 4


def test_concat_replaces_a_sources_own_part_only_when_told_to():
    own = ip.from_arrays({"part": np.array([7, 8, 9])})
    with pytest.raises(ip.DataError, match=r"Source 0 .* replace_part=True"):
        ip.concat(own, own)
    assert ip.concat(own, own, replace_part=True).column("part").tolist() == [0, 0, 0, 1, 1, 1]


def test_zeros_and_ones_for_every_example_are_refused_as_they_could_be_a_mask():
    source, flags = ip.from_arrays({"label": np.array([5, 6, 7, 8])}), np.array([1, 0, 0, 1])
    with pytest.raises(ValueError, match="could be a mask or indices"):
        source.select(flags)
    assert source.column("label", flags).tolist() == [6, 5, 5, 6]  # as a small batch's ids may be
    assert source.select(np.asarray(flags, bool)).column("label").tolist() == [5, 8]
    assert source.select(slice(2)).select(flags).column("label").tolist() == [6, 5, 5, 6]


def test_photos_of_a_store_join_those_of_an_object(tmp_path):
    stored = ip.load(write_classes(tmp_path / "photos"))
    own = ip.as_source([{"image": random_images(1, (20 + n, 30, 3))[0], "label": 0} for n in range(4)])
    batch = next(iter(ip.eval_batches(ip.concat(stored, own), 16, transform=ip.resize(8))))
    alone = next(iter(ip.eval_batches(own, 8, transform=ip.resize(8))))
    np.testing.assert_array_equal(batch["image"][12:], alone["image"][:4])
    ip.concat(stored, own).save(tmp_path / "saved")
    np.testing.assert_array_equal(ip.load(tmp_path / "saved")[0]["image"], stored[0]["image"])


def test_arrays_join_an_object_and_share_its_memory_limit(monkeypatch):
    arrays = small_source(4)
    both = ip.concat(arrays, ip.as_source(list(arrays)))
    batch, expected = (
        ip.Loader(source, 8, transform=ip.random_crop(4))[0] for source in (both, ip.concat(arrays, arrays))
    )
    assert_same(batch, expected)
    monkeypatch.setenv("INPUT_PIPELINE_DECODING_BYTES", str(4 * 3 * 8 * 8 * 3))
    assert both.rows_at_once(100) == both.select("[:2]").rows_at_once(100) == 3


def labelled_object(labels):
    return ip.as_source([{"image": random_images(1, seed=n)[0], "label": x} for n, x in enumerate(labels)])


@pytest.mark.parametrize("is_saved", [False, True])
def test_classes_that_only_an_object_has_are_counted(is_saved, tmp_path):
    seven = labelled_object(np.arange(14) % 7)
    if is_saved:
        seven.save(tmp_path / "copy")
        seven = ip.load(tmp_path / "copy")
    for both in (ip.concat(small_source(8), seven), ip.concat(ip.concat(seven, seven), small_source(8))):
        assert both.info.num_classes == (7 if is_saved else None)
        assert ip.recipes.classification({"train": both}, batch_size=8).info.num_classes == 7
        assert ip.few_shot(both, 1).column("label").tolist() == list(range(7))


def test_a_part_without_labels_keeps_the_class_count():
    unlabelled = ip.from_arrays({"image": random_images(3), "label": np.full(3, -1)})
    assert ip.concat(unlabelled, small_source()).info.num_classes == 4


def test_few_shot_refuses_a_class_of_an_object_that_has_no_name():
    named = ip.from_arrays({"image": random_images(2), "label": [0, 1]}, class_names=["cat", "dog"])
    with pytest.raises(ip.DataError, match="Label 2 has no name"):
        ip.few_shot(ip.concat(named, labelled_object([0, 1, 2])), 1)


@pytest.mark.parametrize("to_label", [int, "class {}".format], ids=["integers", "strings"])
def test_a_concat_can_grow_one_part_at_a_time(to_label):
    joined = ip.from_arrays({"label": [to_label(0)]})
    for number in range(1, 350):
        joined = ip.concat(ip.from_arrays({"label": [to_label(number)]}), joined)
    copy = pickle.loads(pickle.dumps(joined))
    assert copy.column("label").tolist() == [to_label(number) for number in reversed(range(350))]
    assert copy.column("part").tolist() == [0] + [1] * 349 and copy.digest == joined.digest


def test_a_nested_concat_has_the_digest_of_its_parts():
    first, second = small_source(3), small_source(5)
    inner = ip.concat(first, second)
    assert inner.digest == digest_of("concat", digest_of(first.digest, second.digest))
    expected = digest_of("concat", digest_of(second.digest, inner.digest, inner.digest))
    assert ip.concat(second, inner, inner).digest == expected


def test_selections_of_concats_nest_only_as_deep_as_can_be_read():
    joined = part = ip.from_arrays({"x": np.arange(2)})
    for _ in range(50):
        joined = ip.concat(joined, part).select("[1:]")
    assert pickle.loads(pickle.dumps(joined)).digest == joined.digest and len(joined.column("x")) == 52
    with pytest.raises(ValueError, match="nested more than 50 deep"):
        ip.concat(joined, part)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: small_source(4, (5, 5, 3)), "'image' is .* and .*5, 5"),
        (lambda: ip.from_arrays({"image": small_source()[:]["image"]}), "part 1 lacks 'label'"),
        (lambda: [small_source()], r"concat\(\*sources\)"),
    ],
)
def test_concat_refuses_what_does_not_match(other, message):
    with pytest.raises((ip.DataError, ValueError), match=message):
        ip.concat(small_source(), other())


def patients(count=60):
    """Each has one to twenty examples, and one in five is ill."""
    owners = np.arange(count).repeat(np.random.RandomState(0).randint(1, 21, count))
    fields = {"row": np.arange(len(owners)), "patient": [f"p{n}" for n in owners]}
    return ip.from_arrays({"label": (owners % 5 == 0).astype(int), **fields})


@pytest.mark.parametrize("group", [None, "patient"])
def test_folds_hold_out_each_example_once_and_share_out_the_classes(group):
    source = patients()
    folds = ip.folds(source, 5, stratify="label", group=group)
    assert sorted(np.concatenate([held.column("row") for _, held in folds])) == list(range(len(source)))
    for train, held in folds:
        assert sorted([*train.column("row"), *held.column("row")]) == list(range(len(source)))
        off = np.bincount(held.column("label")) - np.bincount(source.column("label")) / 5
        assert np.abs(off).max() < (8 if group else 1)
        assert not group or not {*train.column("patient")} & {*held.column("patient")}


def test_a_split_by_group_follows_its_shares_and_its_seed():
    source = patients(200)
    tests = [ip.split(source, [0.8, 0.2], group="patient", seed=seed)[1] for seed in (0, 1)]
    assert [len(each) / len(source) for each in tests] == pytest.approx([0.2, 0.2], abs=0.01)
    first, second = ({*each.column("patient")} for each in tests)
    assert len(first & second) < len(first) / 2
    assert ip.split(source, [0.8, 0.2], group=list(source.column("patient")))[1].digest == tests[0].digest


@pytest.mark.parametrize("groups_in_class", [1, 2, 4, 6])
def test_shares_hold_though_each_class_has_few_groups(groups_in_class):
    groups = np.arange(1800) // 3
    source = ip.from_arrays({"label": groups // groups_in_class, "group": groups})
    parts = ip.split(source, [0.8, 0.1, 0.1], stratify="label", group="group")
    assert [*map(len, parts)] == pytest.approx([1440, 180, 180], abs=9)
    assert groups_in_class == 1 or len({*parts[0].column("label")}) == 600 // groups_in_class


def test_every_part_gets_a_group_or_the_cause_is_named():
    assert all(map(len, ip.split(patients(3), [0.98, 0.01, 0.01], group="patient")))
    with pytest.raises(ValueError, match=r"3 group\(s\) cannot fill 5 parts"):
        ip.folds(patients(3), 5, group="patient")
    with pytest.raises(ValueError, match="group needs one value per example, but has 2"):
        ip.folds(patients(3), 2, group=[1, 2])
    with pytest.raises(ValueError, match="count must be"):
        ip.folds(patients(), 1)
