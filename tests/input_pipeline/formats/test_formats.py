"""A format is one file and a line in the table, and an input is pieces that stand alone."""

import functools
import pickle
import sys
import types

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.formats import dataset, load
from input_pipeline.store import writing
from scripts.manual import examples
from tests.helpers import assert_same, write_files
from tests.photos import encoded, scene
from tests.released.pins import write_inputs


def test_the_guides_format_gives_an_ordinary_store(tmp_path, monkeypatch):
    (code,) = (each.code for each in examples("docs/reference/extending.md") if "def recognise" in each.code)
    exec(code, vars(module := types.ModuleType("pixels")))
    monkeypatch.setitem(sys.modules, "input_pipeline.formats.pixels", module)
    monkeypatch.setattr(load, "FORMATS", ["pixels:recognise", *load.FORMATS])
    images = np.random.RandomState(0).randint(256, size=(2500, 8, 8, 1)).astype(np.uint8)
    images.tofile(file := tmp_path / "digits.pixels")
    source = ip.load(str(file), "train[900:1100]")
    assert_same(source[:], {"image": images[900:1100]})
    assert source.info.store.is_relative_to(tmp_path / "cache")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist", "cifar10", "photos", "pathfinder32", "generated", "pets"])
def test_pieces_may_run_elsewhere_in_any_order_and_twice(tmp_path, monkeypatch, request, name):
    data = request.getfixturevalue("tfds_dir") if name == "pets" else write_inputs(tmp_path / "data")
    if name == "pathfinder32":
        files = {"imgs/0/a.png": encoded(scene(32, 32), "PNG"), "metadata/0.npy": b"imgs/0 a.png 0 1\n"}
        write_files(data / "pathfinder32/curv_baseline", files)

    def digest(cache):
        monkeypatch.setenv("INPUT_PIPELINE_CACHE", str(tmp_path / cache))
        if name == "generated":
            return ip.pathfinder(32, level="easy", size=10).digest
        split = "easy" if name == "pathfinder32" else "train"
        return ip.load(data / name if name == "photos" else name, split, data_dir=data).digest

    def elsewhere(workshop, pieces, done):
        sent = [(number, pickle.dumps(piece)) for number, piece in pieces]
        made = {each: pickle.loads(each)() for _, each in reversed(sent * 2)}
        return writing.by_threads(workshop, ((n, functools.partial(made.get, x)) for n, x in sent), done)

    expected = digest("threads")
    writers = writing.Writers(elsewhere)
    monkeypatch.setattr(dataset, "write_store", lambda *arguments: writing.write_store(*arguments, writers))
    assert digest("elsewhere") == expected
