"""A loader under a user's mesh, in a fork, beside slow devices, and after its data or batch size changed."""

import os
import pickle
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import input_pipeline as ip
from input_pipeline.io import resources
from tests.helpers import ONE_DEVICE, assert_same, small_source
from tests.photos import write_classes

MIXING = ip.chain(ip.random_flip(), ip.one_hot(4), ip.mixup(1.0))


@pytest.mark.parametrize(
    "mesh", [jax.make_mesh((4, 2), ("data", "model")), Mesh(np.array(jax.devices()[:2]), ("data",))]
)
def test_a_loader_with_no_sharding_follows_the_users_mesh(mesh):
    batches = (loader := ip.Loader(small_source(), 8, transform=MIXING)).iterate(1)
    expected = jax.device_get(loader[1])
    with jax.set_mesh(mesh):
        found = next(batches), jax.jit(loader.transform)(*loader.raw(1))
        assert found[0]["image"].sharding.mesh == mesh
    for batch in found:
        np.testing.assert_allclose(batch["image"], expected["image"], atol=1e-4)


def test_a_fork_is_told_that_it_cannot_go_on(monkeypatch):
    loader, plain = (
        ip.Loader(small_source(), 8, transform=MIXING),
        ip.Loader(small_source(), 8, sharding=ONE_DEVICE),
    )
    next(batches := iter(plain))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    monkeypatch.setattr(resources, "process_id", resources.process_id)  # to be put back
    resources._after_fork()  # as a fork does
    for take in (lambda: next(batches), lambda: loader[0]):
        with pytest.raises(RuntimeError, match=r"forked.*spawn"):
            take()
    assert_same(next(plain.iterate(1)), plain[1])


def test_few_collectives_are_in_flight_though_nobody_waits_for_the_batches():
    loader = ip.Loader(small_source(), 8, transform=MIXING)
    batches = [batch["label"] for batch in loader.iterate(stop=300)]
    assert all(batch.is_ready() for batch in batches[:-5]) and len(loader.runner().device._in_flight) == 4


@pytest.mark.parametrize(("batch_size", "repeated"), [(16, 8), (4, 0)])
def test_the_advice_after_changing_the_batch_size_is_true(batch_size, repeated):
    before, after = (ip.Loader(small_source(), size, sharding=ONE_DEVICE) for size in (8, batch_size))
    with pytest.raises(ValueError, match="repeats the last 8" if repeated else r"\)\.$") as caught:
        iter(after).set_state(before.iterate(7).get_state())
    start = int(re.search(r"start=(\d+)", str(caught.value))[1])
    assert after[start]["id"][repeated : repeated + 4].tolist() == before[7]["id"][:4].tolist()
    with pytest.raises(ValueError, match="no step of it goes on"):
        iter(ip.Loader(small_source(), 8, seed=1)).set_state(before.iterate(7).get_state())


def test_a_pickled_source_refuses_a_store_that_was_rebuilt(tmp_path):
    pickled = pickle.dumps(ip.load(write_classes(tmp_path / "photos"), "train[:50%]"))
    assert len(pickle.loads(pickled)) == 6
    ip.load(write_classes(tmp_path / "photos", classes=["ant"]))
    with pytest.raises(ip.DataError, match="rebuilt from other data"):
        pickle.loads(pickled)
