"""A seed keeps its draws, data keeps its digest, and a program keeps its names."""

import json
from pathlib import Path

import pytest

from tests.helpers import ONE_DEVICE
from tests.released import pins

PINS = json.loads(Path(__file__).with_name("pins_0.1.json").read_text())


@pytest.fixture
def inputs(tmp_path):
    return pins.write_inputs(tmp_path / "data")


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE], ids=["eight devices", "one device"])
@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind in pins.BATCHES for text in PINS[kind]])
def test_batches_are_as_released(inputs, kind, text, sharding):
    found = pins.BATCHES[kind][0](text, inputs, sharding)
    assert found.keys() == PINS[kind][text].keys()
    for name, (form, projections) in PINS[kind][text].items():
        # OpenCV's rounding differs between processors. Another draw moves a projection by tens.
        tolerance = (0.5 if kind == "photos" else 0.005) if "image" in name else 2e-4
        assert found[name] == [form, pytest.approx(projections, abs=tolerance)], name


def test_digests_and_positions_are_as_released(inputs):
    assert pins.digests(inputs) == PINS["digests"]


def test_every_released_call_still_fits():
    calls = pins.public_calls()
    for name, before in PINS["calls"].items():
        assert name in calls
        if before is not None:
            # An argument that was required may gain a default.
            now = [
                each.partition("=")[0] if each.partition("=")[0] in before else each for each in calls[name]
            ]
            by_place = [each for each in before if each[0] != "*"]
            assert now[: len(by_place)] == by_place and set(before) <= set(now), name
            assert all("=" in each for each in set(now) - set(before)), name


@pytest.mark.parametrize("name", PINS["configs"])
def test_every_released_config_field_is_there(name):
    assert set(PINS["configs"][name].split()) <= set(pins.config_fields(name).split())
