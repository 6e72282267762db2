"""A run knows what it was trained on, and which splits had a part in choosing its weights."""

import shutil

import numpy as np
import pytest

import input_pipeline as ip
import train
from tests.helpers import small_source, write_idx
from tests.photos import write_classes, write_photos
from tests.training import linear_config, small_config, write_arrays
from train.evaluate import evaluate
from train.learner import scored_splits
from train.run import open_task
from train.user_code import Trust

pytestmark = pytest.mark.usefixtures("light_runs")


def test_rerunning_resuming_and_scoring_refuse_other_data_and_other_classes(tmp_path):
    def rename(data, name):
        for split in ("train", "test"):
            (data / split / "cat").rename(data / split / name)

    changes = {
        "the train data was 12 examples": lambda data: write_photos(data, ["train/cat/new.jpg"], 50),
        "the test data was 4 examples": lambda data: write_photos(data, ["test/cat/new.jpg"], 50),
        "the test data was .* now 4 examples": lambda data: (data / "test/cat/0.jpg").rename(
            data / "test/dog/9.jpg"
        ),
        "class 0 of 'label' was 'cat' and is now 'dog'": lambda data: rename(data, "kitten"),
        "class 0 of 'label' was 'cat' and is now 'bird'": lambda data: rename(data, "bird"),
        "held-out splits were": lambda data: write_classes(data / "val", 1),
    }
    write_classes(tmp_path / "data/train")
    write_classes(tmp_path / "data/test", 2)
    config, run = linear_config(tmp_path / "data", tmp_path, image_size=8), tmp_path / "run"
    results = train.train_and_evaluate(config, run)
    written = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    for message, change in changes.items():
        change(tmp_path / "data")
        for steps in (2, 3):
            config.num_steps = steps
            with pytest.raises(train.RunError, match=message):
                train.train_and_evaluate(config, run)
        with pytest.raises(train.RunError, match=message):
            evaluate(run, trust=Trust(workdir=True))
        shutil.rmtree(tmp_path / "data")
        shutil.copytree(tmp_path / "moved", tmp_path / "data")
    config.update(dataset=str(tmp_path / "moved"), num_steps=2)
    assert train.train_and_evaluate(config, run) == results
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == written

    shutil.rmtree(run / "checkpoints")
    assert train.train_and_evaluate(config, run) == results
    config.num_steps = 3
    with pytest.raises(train.RunError, match="no checkpoint to go on from"):
        train.train_and_evaluate(config, run)


def test_test_images_that_were_trained_on_are_counted_and_not_scored(tmp_path):
    for split in ("train", "test"):
        write_classes(tmp_path / "data" / split, 2)
    shutil.copy(tmp_path / "data/train/cat/0.jpg", tmp_path / "data/test/cat/copy.jpg")
    results = train.train_and_evaluate(
        linear_config(tmp_path / "data", tmp_path, image_size=8), tmp_path / "run"
    )
    assert (results["eval"]["test"]["count"], results["eval"]["test"]["duplicates"]) == (4, 1)


def test_a_run_whose_folders_were_numbered_as_text_names_the_flag_that_resumes_it(tmp_path, monkeypatch):
    config = linear_config(write_classes(tmp_path / "data", 2, ["2", "10"]), tmp_path, image_size=8)
    with monkeypatch.context() as earlier:
        earlier.setattr("input_pipeline.formats.layouts.layout.folder_classes", sorted)
        train.train_and_evaluate(config, tmp_path / "run")
    config.num_steps = 3
    with pytest.raises(train.RunError, match=r"""--config\.class_names="\('10', '2'\)\""""):
        train.train_and_evaluate(config, tmp_path / "run")
    assert train.load(tmp_path / "run", trust_code=True).class_names == ["10", "2"]
    config.class_names = ("10", "2")
    assert train.train_and_evaluate(config, tmp_path / "run")["step"] == 3


def test_a_run_without_its_digests_still_notices_other_data(tmp_path):
    labels, file, run = np.arange(16) % 2, tmp_path / "a.npz", tmp_path / "run"
    train.train_and_evaluate(config := linear_config(write_arrays(file, labels, test=1), tmp_path), run)
    (run / "task.json").unlink()
    shutil.rmtree(run / "code")
    write_arrays(file, 1 - labels, test=1)
    with pytest.raises(train.RunError, match=r"digest \(of the data.* new --workdir"):
        train.train_and_evaluate(config, run)
    write_arrays(file, labels[:10], test=1)
    with pytest.raises(train.RunError, match="test data had 16 examples and now has 10"):
        train.train_and_evaluate(config, run)


def test_the_split_that_chose_the_weights_is_not_reported_as_test(tmp_path, caplog):
    data = write_arrays(tmp_path / "a.npz", np.arange(16) % 2, val=1)
    results = train.train_and_evaluate(linear_config(data, tmp_path, keep_best=True), tmp_path / "run")
    assert list(results["eval"]) == ["validation"] and "no test score" in caplog.text
    assert evaluate(tmp_path / "run", trust=Trust(workdir=True))["eval"] == results["eval"]


@pytest.mark.slow
def test_a_run_may_gain_a_test_split_but_not_lose_it(tmp_path):
    for split, count in (("train", 6), ("val", 2)):
        write_classes(tmp_path / "data" / split, count)
    config, run = linear_config(tmp_path / "data", tmp_path, image_size=8, keep_best=True), tmp_path / "run"
    assert "test" not in train.train_and_evaluate(config, run)["eval"]
    write_classes(tmp_path / "data/test", 3)
    assert evaluate(run, trust=Trust(workdir=True))["eval"]["test"]["count"] == 6
    assert train.train_and_evaluate(config, run)["eval"]["test"]["count"] == 6
    shutil.rmtree(tmp_path / "data/test")
    with pytest.raises(train.RunError, match=r"the test data was 6 examples.* is now gone"):
        train.train_and_evaluate(config, run)


@pytest.mark.parametrize(
    ("changes", "has_test"),
    [
        ({"keep_best": True}, True),
        ({"splits.validation": "test[:50%]"}, True),
        ({"splits.validation": "test[:50%]", "keep_best": True}, False),
        ({"splits.validation": "test[:50%]", "splits.test": "test[50%:]", "keep_best": True}, True),
        ({"splits.test": "train[90%:]"}, False),
        ({"splits.train": "train+test"}, False),
    ],
)
def test_a_test_split_is_scored_only_if_none_of_it_chose_the_weights(changes, has_test, tmp_path):
    write_idx(tmp_path / "mnist")
    assert ("test" in scored_splits(open_task(small_config("mnist", tmp_path, **changes)))) == has_test


def test_shared_examples_are_counted_through_selections():
    source = small_source(20)
    assert ip.support.count_shared(source.select("[5:]").select([0, 2, 4]), source.select("[:8]")) == 2
    assert ip.support.count_shared(source, small_source(21)) == 0
