"""Classes, multi-hot rows and values as targets."""

import json

import numpy as np
import optax
import pytest
from PIL import Image

import input_pipeline as ip
import train
from tests.helpers import random_images
from tests.photos import write_photos
from tests.training import linear_config, small_config
from train import predict as predictions
from train.errors import RunError
from train.run import open_task
from train.tasks import losses
from train.user_code import Trust

CLASSES = np.arange(24) % 3
MULTI_HOT = np.eye(3, dtype=np.uint8)[CLASSES] | np.eye(3, dtype=np.uint8)[np.arange(24) // 8]
VALUES = np.stack([1000 + 7.5 * np.arange(24), np.arange(24) / -100], axis=1).astype(np.float32)


def choose_loss(labels, loss=None):
    source = ip.from_arrays({"image": random_images(24), "label": labels})
    return losses.choose_loss(ip.recipes.Recipe({"train": source}, batch_size=8), loss)


@pytest.mark.parametrize(
    ("labels", "given", "loss", "outputs"),
    [
        (CLASSES, None, "softmax", 3),
        (CLASSES[:, None], None, "softmax", 3),
        (np.eye(3)[CLASSES] * 0.7 + 0.1, None, "softmax", 3),
        (MULTI_HOT, None, "sigmoid", 3),
        (MULTI_HOT.astype(bool), None, "sigmoid", 3),
        (VALUES, None, "mse", 2),
        (VALUES[:, 0], None, "mse", 1),
        (CLASSES, "mse", "mse", 1),
        (CLASSES, "sigmoid", "sigmoid", 3),
        (CLASSES / 2, "sigmoid", "sigmoid", 1),
        (CLASSES.astype(float), "softmax", "softmax", 3),
    ],
)
def test_the_labels_choose_the_loss_unless_it_is_set(labels, given, loss, outputs):
    assert (found := choose_loss(labels, given))["loss"] == loss and found["outputs"] == outputs


@pytest.mark.parametrize(
    ("labels", "loss", "message"),
    [
        (CLASSES - 2, "softmax", "train split include -2"),
        (MULTI_HOT, "softmax", "do not add up to 1"),
        (VALUES, "sigmoid", "outside 0 to 1"),
        (VALUES[:, 0], "softmax", "not whole numbers"),
        (np.where(np.arange(24) == 5, np.nan, 0.5), None, "example 5 in the train split is not finite"),
        (np.array(["cat", "dog"] * 12), "mse", "classes such as 'cat'"),
    ],
)
def test_a_loss_that_cannot_take_the_labels_says_why(labels, loss, message):
    with pytest.raises(RunError, match=message):
        choose_loss(labels, loss)


def test_mean_average_precision_is_as_worked_by_hand():
    scores = np.array([[0.9, 0, 0], [0.8, 0, 0], [0.7, 0, 0], [0.1, 0, 0]])
    applies = np.array([[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    # The second class is all ties, so it gets its share. The third never applies, and is left out.
    assert losses.mean_average_precision(scores, applies) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 4) / 2)


def test_top_5_comes_with_many_classes():
    logits, labels = np.tile(-np.arange(12.0), (4, 1)), np.array([0, 4, 5, 11])
    assert losses.Softmax(12, True).score(logits, labels, 0)["top5_accuracy"].tolist() == [1, 1, 0, 0]
    assert losses.Softmax(12, True).score(0 * logits, labels, 0)["top5_accuracy"].tolist() == [1, 1, 0, 0]
    assert "top5_accuracy" not in losses.Softmax(10, True).score(logits[:, :10], labels % 10, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("labels", [MULTI_HOT, VALUES], ids=["multi-hot", "values"])
def test_the_scores_are_those_of_the_predictions(labels, tmp_path):
    images, file = random_images(21, seed=1), tmp_path / "a.npz"
    np.savez(file, x_train=random_images(24), y_train=labels, x_test=images, y_test=labels[:21])
    scores = train.train_and_evaluate(small_config("mnist", tmp_path, dataset=str(file)), tmp_path / "run")
    scores, answers = scores["eval"]["test"], train.load(tmp_path / "run").predict(images)
    Image.fromarray(images[0]).save(tmp_path / "a.png")
    line = json.loads(predictions.predict(tmp_path / "run", inputs=tmp_path / "a.png").read_text())
    if labels is VALUES:
        errors = answers - labels[:21]
        expected = {"mean_absolute_error": abs(errors).mean(), "loss": ((errors / labels.std(0)) ** 2).mean()}
        assert scores.pop("target_errors") == pytest.approx(abs(errors).mean(axis=0), rel=1e-4)
        assert line["values"] == pytest.approx(answers[0], rel=1e-5)
    else:
        loss = optax.sigmoid_binary_cross_entropy(np.log(answers / (1 - answers)), labels[:21])
        expected = {"mean_average_precision": losses.mean_average_precision(answers, labels[:21] == 1)}
        expected["loss"] = float(loss.sum(axis=1).mean())
        assert line["probabilities"] == pytest.approx(answers[0], abs=1e-5)
        assert line["classes"] == [str(n) for n in np.flatnonzero(answers[0] >= 0.5)]
    assert scores == pytest.approx({"count": 21, **expected}, rel=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        18 + 2 * np.arange(24),
        np.arange(24),
        CLASSES + 1,
        CLASSES - 2,
        CLASSES.astype(float),
        MULTI_HOT * 2.0 - 1,
    ],
    ids=["ages", "all different", "ratings", "negative", "whole floats", "rows of -1 and 1"],
)
def test_targets_that_could_be_classes_or_amounts_need_a_loss(labels):
    with pytest.raises(RunError, match=r"--config\.loss=mse"):
        choose_loss(labels)
    assert choose_loss(labels, "mse")["loss"] == "mse"


def table_task(folder, column, cells, **changes):
    write_photos(folder, [f"{n}.jpg" for n in range(len(cells))])
    (folder / "a.csv").write_text(
        f"image,{column}\n" + "".join(f"{n}.jpg,{x}\n" for n, x in enumerate(cells))
    )
    return open_task(small_config("mnist", folder, dataset=str(folder / "a.csv"), **changes))


def test_whole_numbers_from_0_are_classes_only_in_a_column_that_is_named_for_them(tmp_path):
    assert table_task(tmp_path / "a", "class_id", CLASSES).answers == "class"
    for column in ("cells", "target_age", "label_count"):
        with pytest.raises(RunError, match=f"'{column}' are 3 different whole numbers from 0 to 2"):
            table_task(tmp_path / column, column, CLASSES)


def test_mse_does_not_take_an_empty_cell_for_minus_one(tmp_path):
    with pytest.raises(RunError, match="are empty or -1"):
        table_task(tmp_path, "age", [60, "", 61, 62] * 3, label="age", loss="mse")


@pytest.mark.usefixtures("light_runs")
@pytest.mark.parametrize("label", ["defect", None])
def test_a_predicted_value_is_under_the_name_of_its_column(label, tmp_path):
    table_task(tmp_path / "data", "defect", np.arange(12) / 8)
    config = linear_config(tmp_path / "data/a.csv", tmp_path, label=label, image_size=8)
    train.train_and_evaluate(config, tmp_path / "run")
    options = {"inputs": tmp_path / "data", "output": tmp_path / "out.csv"}
    table = predictions.predict(tmp_path / "run", trust=Trust(workdir=True), **options).read_text()
    assert table.splitlines()[0] == '"path","defect","error"'
    labels = (tmp_path / "data/a.csv").read_bytes()
    with pytest.raises(ValueError, match="holds no earlier predictions"):
        predictions.predict(tmp_path / "run", inputs=tmp_path / "data", output=tmp_path / "data/a.csv")
    assert (tmp_path / "data/a.csv").read_bytes() == labels


def test_a_run_that_has_started_is_not_refused_for_its_labels():
    source = ip.from_arrays({"image": random_images(24), "label": MULTI_HOT})
    found = losses.choose_loss(ip.recipes.Recipe({"train": source}, batch_size=8), "softmax", strict=False)
    assert found == {"loss": "softmax", "outputs": 3, "of_classes": True}


def test_one_float_target_takes_its_name_from_the_config(tmp_path):
    np.savez(file := tmp_path / "a.npz", x=random_images(24), y=VALUES[:, 1])
    task = open_task(small_config("mnist", tmp_path, dataset=str(file), class_names=("price",)))
    assert task.class_names == ["price"]
