"""benchmarks.accelerator: what it finds and says. Its figures are not tested."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import input_pipeline as ip
from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import agreement, compiling, configs, gpu_compiler, programs, tables
from benchmarks.accelerator.inputs import Inputs
from benchmarks.accelerator.steps import open_untrained_task
from benchmarks.pages import write_block
from input_pipeline.io.packages import MissingPackageError
from tests.forks import forked
from tests.helpers import python, write_idx
from tests.photos import write_classes
from tests.training import CONFIGS
from train import shipped_config


@pytest.mark.slow
def test_it_runs_on_a_cpu_and_replaces_its_own_table(tmp_path):
    write_idx(tmp_path / "data")
    (page := tmp_path / "page.md").write_text(
        "Mine\n<!-- written by benchmarks.accelerator -->old<!-- end -->"
    )
    flags = "--only", "color_mnist", "--page", page, "--data-dir", tmp_path / "data"
    result = forked("-m", "benchmarks.accelerator", *flags, "--photos", write_classes(tmp_path / "photos"))
    assert result.returncode == 0, result.stderr
    text = page.read_text()
    assert text.startswith("Mine\n") and "old<" not in text and result.stdout.strip() in text
    assert "| `color_mnist:full` | real | 1, not 256 | " in text and "12 real photos" in text
    assert text.count("**") == 2 and "**JAX found no GPU or TPU.**" in text
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_it_says_what_it_could_not_do_and_fails(tmp_path, monkeypatch):
    def missing(*_, **__):
        raise MissingPackageError("Run: pip install simplejpeg")

    monkeypatch.setattr(agreement, "of_other_transforms", lambda _: {})
    monkeypatch.setattr(ip, "load", missing)
    monkeypatch.setattr(configs, "Trial", missing)
    args = command._arguments(["--only", "imagenet", "--page", str(page := tmp_path / "page.md")])
    for start, said in ((time.monotonic(), "**failed:** `Run: pip"), (-1000, "**not reached:**")):
        assert not command._run(args, Path(tempfile.mkdtemp(dir=tmp_path)), start)
        assert said in page.read_text() and "Photos were not timed. Run: pip" in page.read_text()
    page.write_text(mine := "<!-- written by benchmarks.accelerator --> and my own notes")
    with pytest.raises(ValueError, match="Put that back"):
        write_block(page, "accelerator", "")
    assert page.read_text() == mine


@pytest.mark.slow
def test_without_data_every_config_gets_inputs_of_its_own_shapes(tmp_path, no_network, monkeypatch):
    monkeypatch.setattr("benchmarks.accelerator.inputs._RANDOM_PHOTOS", 2)
    inputs, shapes = Inputs(tmp_path, None, None, 200), {}
    for name in CONFIGS:
        said = inputs.feed(config := shipped_config(f"{name}:full"))
        assert open_untrained_task(config).data.eval_splits
        if not said.startswith("generated"):
            source = ip.load(config.dataset, "test", data_dir=config.data_dir)
            shapes[name] = said.split()[0], source[0]["image"].shape, source.info.num_classes
    assert shapes["cifar100"] == ("random", (32, 32, 3), 100) and shapes["mnist"] == (
        "random",
        (28, 28, 1),
        10,
    )
    assert shapes["imagenet"][:2] == ("random", (375, 500, 3)) and len(shapes) == len(CONFIGS) - 3


@pytest.mark.parametrize("option", ["data_dir", "photos"])
def test_a_folder_without_the_data_is_refused(tmp_path, option):
    with pytest.raises(ValueError, match="or leave it out"):
        Inputs(tmp_path, **{"data_dir": None, "photos": None, option: tmp_path}, count=4)


def test_a_batch_that_differs_is_caught():
    pixels = np.random.RandomState(0).uniform(0, 255, 100).astype(np.float32)
    batch = {"image": pixels, "id": np.arange(100)}
    assert str(agreement.compare(batch, batch)) == "equal"
    assert agreement.compare(batch | {"image": np.nextafter(pixels, 0)}, batch).holds
    for name, wrong in (
        ("image", pixels.astype(np.float16).astype(np.float32)),  # TF32's precision
        ("image", np.where(pixels > 250, np.nan, pixels)),
        ("id", np.arange(100) | 1),
    ):
        found = agreement.compare(batch | {name: wrong}, batch)
        assert not found.holds and f"{name} differs" in str(found)


def test_rounded_images_may_differ_by_one_level_and_label_maps_by_none():
    pixels = np.random.RandomState(0).randint(0, 254, (2, 8, 8, 3)).astype(np.uint8)
    batch = {"image": pixels, "normalized": pixels / np.float32(127.5) - 1, "segmentation": pixels[..., 0]}

    def holds(name, change):
        return agreement.compare(batch | {name: batch[name] + change}, batch, is_rounded=True).holds

    assert holds("image", 1) and holds("normalized", 1 / 127.5)
    assert not (holds("image", 2) or holds("normalized", 2 / 127.5) or holds("segmentation", 1))


def test_only_a_rare_pixel_may_have_its_rounding_enlarged():
    batch = {"image": np.zeros((10, 10, 10, 10), np.float32)}

    def holds(count, value):
        image = np.where(np.arange(10_000).reshape(10, 10, 10, 10) < count, np.float32(value), batch["image"])
        return agreement.compare({"image": image}, batch, is_rounded=True, spared=0.001).holds

    assert holds(5, 0.03) and not holds(20, 0.03)
    assert not any(holds(1, value) for value in (0.5, np.inf, np.nan))


def test_a_config_that_does_not_fit_is_cut_and_one_that_fails_or_is_late_is_named(tmp_path, monkeypatch):
    def measured(row, *_):
        if row.batch_size > 32:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        raise jax.errors.JaxRuntimeError("INTERNAL: no | kernel\nmore")

    monkeypatch.setattr(configs, "_measured", measured)
    monkeypatch.setattr(configs.Trial, "compile", lambda _: None)
    inputs = Inputs(tmp_path, None, None, 40)
    (row,) = configs.rows(["quickstart:full"], inputs, None, 1, time.monotonic() + 1000)
    table = tables.configs(["quickstart:full", "mnist:full"], {"quickstart:full": row})
    assert "| 32, not 512 | **failed:** `INTERNAL: no / kernel` |" in table and "`--minutes`" in table
    assert list(configs.rows(["mnist:full"], inputs, None, 1, time.monotonic())) == []


@pytest.mark.slow
@pytest.mark.skipif(
    not gpu_compiler.is_installed(), reason="Run: python -m benchmarks.accelerator.gpu_compiler"
)
def test_a_config_compiles_for_h100s(tmp_path):
    flags = "--compile-for", "h100", "--only", "cifar10", "--page", tmp_path / "page.md"
    result = python("-m", "benchmarks.accelerator", *flags)
    assert result.returncode == 0, result.stderr
    assert "not run" in result.stdout and result.stdout.strip() in (tmp_path / "page.md").read_text()
    one, eight = (line.split(" | ") for line in result.stdout.splitlines() if "cifar10:full" in line)
    assert one[1:4] == ["1", "2,048", "0.15"] and eight[1] == "8"
    assert 0.15 < float(eight[4]) < float(one[4]) < 80
    assert one[6] == "none" and "all-reduce" in eight[6] and "all-gather" not in eight[6]
    assert int(one[7]) > 0 and one[8] == eight[8] == "0 |"


@pytest.mark.optimized
def test_a_loop_over_examples_and_too_much_memory_are_caught():
    def row(function, peak_bytes=1, devices=8):
        program = programs.parse(jax.jit(function).lower(np.ones((64, 300, 300))).compile().as_text())
        assert program.kernels
        return compiling.Row("x", devices, 512, compiling.Compiled(None, peak_bytes, 1, program, program))

    looping = row(lambda images: jax.lax.map(lambda image: image @ image, images))
    assert not looping.passes and "**1, over examples**" in compiling.table([looping])
    large = row(jax.numpy.sin, 81e9)
    assert not large.passes and "**81.0, too much**" in compiling.table([large])
    assert row(jax.numpy.sin, 79e9).passes and row(jax.numpy.sin, 81e9, devices=1).passes
