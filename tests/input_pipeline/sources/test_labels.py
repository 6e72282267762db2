"""Labels in every form give the same class numbers, from arrays, stores and objects."""

import pickle

import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, random_images

NUMBERS = np.arange(16) * 7 % 3
WORDS = np.array(["cat", "dog", "fox"])[NUMBERS]
FORMS = {
    "column": NUMBERS[:, None],
    "words": WORDS,
    "bytes": WORDS.astype(bytes),
    "a table's words": WORDS.astype(object),
    "digits": np.array(["2", "10", "11"])[NUMBERS],
}


def labelled(labels, kind="arrays", folder=None, **options):
    source = ip.from_arrays({"image": random_images(len(labels)), "label": labels}, **options)
    if kind == "store":
        source.save(folder / "store")
        return ip.load(folder / "store")
    return ip.as_source(list(source), **options) if kind == "object" else source


def first_labels(source, transform=None):
    return np.asarray(
        ip.Loader(source, 16, transform=transform, shuffle=False, sharding=ONE_DEVICE)[0]["label"]
    )


@pytest.mark.parametrize("kind", ["arrays", "store", "object"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_class_numbers(form, kind, tmp_path):
    source = labelled(FORMS[form], kind, tmp_path)
    assert source[1]["label"] == FORMS[form][1]
    np.testing.assert_array_equal(first_labels(source), NUMBERS.reshape(FORMS[form].shape))
    np.testing.assert_array_equal(first_labels(source, ip.one_hot(3)), np.eye(3)[NUMBERS])
    data = ip.recipes.classification(
        {"train": source}, batch_size=16, augment=ip.chain(), sharding=ONE_DEVICE
    )
    assert data.info.num_classes == 3 and next(iter(data.eval("train")))["label"].tolist() == NUMBERS.tolist()
    assert len(ip.few_shot(source, 2)) == 6


@pytest.mark.parametrize("order", [("train", "test"), ("test", "train")])
def test_a_recipe_counts_the_classes_of_a_users_object_in_any_split(order):
    image = np.zeros((8, 8, 3), np.uint8)
    three = ip.from_arrays({"image": np.stack([image] * 8), "label": np.arange(8) % 3})
    four = ip.as_source([{"image": image, "label": n % 4} for n in range(8)])
    sources = dict(zip(order, (three, four), strict=True))
    assert ip.recipes.classification(sources, batch_size=4, sharding=ONE_DEVICE).info.num_classes == 4


def test_booleans_are_two_classes():
    source = labelled(NUMBERS > 0)
    assert source.info.num_classes == 2 and first_labels(source).dtype == bool
    np.testing.assert_array_equal(first_labels(source, ip.one_hot(2)).argmax(axis=1), NUMBERS > 0)
    assert (
        ip.recipes.classification({"train": source}, sharding=ONE_DEVICE).train[0]["label"].dtype == np.int32
    )


def test_labels_follow_class_names_and_must_be_among_them():
    assert first_labels(labelled(WORDS, class_names=["fox", "dog", "cat"])).tolist() == (2 - NUMBERS).tolist()
    with pytest.raises(ip.DataError, match="'fox' is not among class_names"):
        labelled(WORDS, class_names=["cat", "dog"])
    with pytest.raises(ip.DataError, match="Label 3 has no name"):
        first_labels(ip.as_source(list(labelled(NUMBERS + 1)), class_names=list("abc")))


@pytest.mark.parametrize("kind", ["arrays", "store", "object"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [(NUMBERS + 1, "label 3. Subtract 1"), (NUMBERS % 2 * 2 - 1, "-1 and 1"), (NUMBERS * -100, "label -200")],
)
def test_one_hot_refuses_a_label_that_it_has_no_place_for(labels, message, kind, tmp_path):
    passing_on = ip.map_examples(lambda example, key: {**example, "image": example["image"] // 2})
    with pytest.raises(ValueError, match=rf"one_hot\(3\).*{message}"):
        loader = ip.Loader(
            labelled(labels, kind, tmp_path), 16, transform=ip.chain(passing_on, ip.one_hot(3))
        )
        assert kind == "object"  # the others are refused at once
        loader[0]


def test_one_hot_takes_what_it_has_a_place_for():
    source, shifted = (
        labelled(NUMBERS - 1),
        ip.map_batch(lambda batch, key: {**batch, "label": batch["label"] - 1}),
    )
    np.testing.assert_array_equal(first_labels(source, ip.one_hot(2)), np.eye(3)[NUMBERS, 1:])
    assert first_labels(source.select(NUMBERS != 1), ip.one_hot(2))[:, 0].sum() == 0
    assert first_labels(labelled(NUMBERS).select(NUMBERS < 2), ip.one_hot(2)).sum() == 16
    assert first_labels(labelled(NUMBERS + 1), ip.chain(shifted, ip.one_hot(3))).sum() == 16


def test_splits_agree_on_their_classes(tmp_path, caplog):
    def save(name, labels, **options):
        images = random_images(2, seed=len(name))
        ip.from_arrays({"image": images, "label": np.array(labels)}, **options).save(tmp_path / name)

    save("named/train", [0, 1], class_names=["cat", "dog"])
    save("named/test", [0, 1], class_names=["dog", "fox"])
    for join in (lambda path: ip.load(path, "train+test"), ip.recipes.classification):
        with pytest.raises(ip.DataError, match=r"label 0 is 'cat' in .*train.* and 'dog' in .*test"):
            join(tmp_path / "named")
    save("counted/train", [0, 1])
    save("counted/test", [4, 1])
    assert ip.load(tmp_path / "counted", "train+test").info.num_classes == 5
    assert ip.recipes.classification(tmp_path / "counted").info.num_classes == 5
    save("words/train", ["dog", "cat"])
    save("words/test", ["dog", "ant"])
    assert first_labels(ip.load(tmp_path / "words", "train+test"))[:4].tolist() == [1, 0, 1, 2]
    assert first_labels(ip.load(tmp_path / "words", "test"))[:2].tolist() == [1, 2]
    data = pickle.loads(pickle.dumps(ip.recipes.classification(tmp_path / "words")))
    assert first_labels(data.eval("test").source.select([1, 0]))[:2].tolist() == [2, 1]
    assert data.info.class_names == ["cat", "dog", "ant"] and not caplog.records


def test_a_recipe_takes_each_split_in_its_own_form():
    splits = {"train": labelled(NUMBERS, class_names=["cat", "dog", "fox"]), "a": labelled(NUMBERS[:, None])}
    splits |= {"b": labelled(WORDS[NUMBERS > 0]), "c": ip.from_arrays({"image": random_images(2)})}
    data = ip.recipes.classification(splits, batch_size=2, sharding=ONE_DEVICE)
    assert [next(iter(data.eval(split)))["label"].tolist() for split in "ab"] == [[0, 1], [1, 2]]
    assert "label" not in next(iter(data.eval("c")))
    with pytest.raises(ip.DataError, match="-1 means no label"):
        ip.recipes.classification({"train": labelled(NUMBERS % 2 * 2 - 1)})
    with pytest.raises(ip.DataError, match="numbers with no names"):
        ip.recipes.classification({"train": labelled(WORDS), "test": labelled(NUMBERS)})


def test_a_recipe_does_not_score_one_class_as_another():
    splits = {
        k: labelled(NUMBERS % 2, class_names=["cat", x]) for k, x in {"train": "dog", "test": "fox"}.items()
    }
    with pytest.raises(ip.DataError, match="classes differ"):
        ip.recipes.split_sources(splits)


def test_one_hot_rows_are_classes_for_stratifying_and_balancing():
    classes = np.array([0] * 12 + [1] * 4)
    rows, numbers = labelled(np.eye(2, dtype=np.float32)[classes]), labelled(classes)
    for parts in zip(
        *(ip.split(each, [0.75, 0.25], stratify="label") for each in (rows, numbers)), strict=True
    ):
        np.testing.assert_array_equal(parts[0].column("label").argmax(axis=1), parts[1].column("label"))
    assert ip.Loader(rows, 8, order=ip.orders.balanced())[0]["label"].sum(axis=0).tolist() == [4, 4]


def test_split_shares_out_each_class_and_keeps_its_meaning():
    labels = np.arange(40).repeat(np.arange(40) + 1)
    source = ip.from_arrays({"label": labels, "row": np.arange(len(labels))})
    parts = ip.split(source, [0.7, 0.2, 0.1], stratify="label", seed=1)
    assert sorted(np.concatenate([part.column("row") for part in parts])) == list(range(820))
    for part, share in zip(parts, [0.7, 0.2, 0.1], strict=True):
        counts = np.bincount(part.column("label"), minlength=40)
        assert (
            np.abs(counts - share * np.bincount(labels)).max() <= 1 + 1e-9
            and abs(len(part) - share * 820) <= 1
        )
    assert parts[2].column("row")[:4].tolist() == [129, 120, 528, 539]
    assert ip.split(source, [0.5, 0.5])[0].digest != ip.split(source, [0.5, 0.5], seed=1)[0].digest
    for shares in ([80, 20], 0.8, [1.5, -0.5], [0.9999, 0.0001]):
        with pytest.raises(ValueError, match="share"):
            ip.split(source, shares)
