"""The command that compares runs."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import train
from tests.forks import forked
from tests.helpers import write_files, write_idx
from tests.training import NET, linear_config, small_config, write_arrays
from train import figures
from train.compare import compare

pytestmark = pytest.mark.usefixtures("light_runs")


def table_of(text):
    """Each run's cells by the name of their field or score, whichever way the table is laid out."""
    header, *rows = (re.split(r"  +", line) for line in text.split("\n\n")[0].splitlines())
    if "step" not in header:
        header, *rows = zip(header, *rows, strict=True)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "mnist")
    return lambda name, **changes: train.train_and_evaluate(
        linear_config("mnist", tmp_path, log_every=1, **changes), f"runs/{name}"
    )


def test_it_prints_what_differs_and_the_scores_and_draws_each_run_without_its_data_or_code(run, tmp_path):
    results = {"a": run("a"), "_$b^$": run("_$b^$", seed=1, **{"optimizer.learning_rate": 0.5})}
    shutil.rmtree("mnist")
    (tmp_path / "net.py").unlink()
    write_files(tmp_path / "runs", {"notes.txt": b"", "published weights/config.json": b"{}"})
    result = forked("-m", "train.compare", "runs", cwd=tmp_path)
    table = table_of(result.stdout)
    scores = [f"{split}/{name}" for split in ("validation", "test") for name in ("accuracy", "loss")]
    assert table.keys() == results.keys() and list(table["a"]) == [
        "optimizer.learning_rate",
        "seed",
        "step",
        *scores,
    ]
    for name, row in table.items():
        assert float(row["test/loss"]) == pytest.approx(results[name]["eval"]["test"]["loss"], rel=1e-3)
    assert (table["a"]["seed"], table["_$b^$"]["optimizer.learning_rate"]) == ("0", "0.5")
    colours = set(map(tuple, np.asarray(Image.open("comparison.png")).reshape(-1, 3).tolist()))
    assert {(0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)} <= colours


def test_it_tells_other_code_other_tasks_and_a_run_that_went_on_past_its_results(run, tmp_path):
    run("a")
    config = linear_config("mnist", tmp_path, log_every=1)
    (tmp_path / "net.py").write_text(NET + "# edited")
    train.train_and_evaluate(config, "runs/b")
    config.num_steps = 5
    with pytest.raises(ZeroDivisionError):
        train.train_and_evaluate(config, "runs/b", callbacks=[lambda step, _: 1 / (4 - step)])
    table = table_of(compare(["runs/a", "runs/b"], "out.png"))
    assert table["a"]["the code of model"] != table["b"]["the code of model"]
    assert (table["b"]["step"], table["b"]["test/loss"]) == ("4, unfinished", "-")

    train.train_and_evaluate(small_config("denoise", tmp_path), "other/a\x1b[2J")
    text = compare(["runs/a", "other"], "out.png")
    table = table_of(text)
    assert table["runs/a"]["task"] == "classification" and "unet.widths" not in text and "\x1b" not in text


def test_data_that_has_changed_under_its_name_is_shown_whatever_else_differs(run, tmp_path):
    for name, model, count in (("a", "convnet", 16), ("b", f"{tmp_path}/net.py:Net", 24)):
        data = write_arrays(tmp_path / "set.npz", np.arange(count) % 2, test=1)
        train.train_and_evaluate(linear_config(data, tmp_path, model=model), f"runs/{name}")
    table = table_of(compare(["runs"], "out.png"))
    assert table["a"]["the test data"].startswith("16 ") and table["b"]["the test data"].startswith("24 ")


def test_a_wrong_folder_or_output_is_refused(run):
    with pytest.raises(train.RunError, match="mnist holds no run"):
        compare(["mnist"], "out.png")
    with pytest.raises(ValueError, match=r"must end in \.png"):
        compare(["mnist"], "runs/a/config.json")


def test_many_runs_have_curves_that_can_be_told_apart(monkeypatch):
    monkeypatch.setattr(figures, "rendered", lambda figure: figure)
    figure = figures.draw_runs({f"run {n}": [{"step": 1, "train/loss": n}] for n in range(25)})
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 25
    assert len(figure.legends[0].get_texts()) == 25
