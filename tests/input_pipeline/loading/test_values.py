"""Loaders print as the call that made them, and pickle."""

import pickle

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, assert_same, python, small_source, write_idx
from tests.photos import write_classes

SOURCE = "<Source arrays: 40 examples of image, label>"
AUGMENT = ip.chain(ip.random_resized_crop(6), ip.normalize())
MESH = NamedSharding(jax.make_mesh((4, 2), ("data", "model")), PartitionSpec("data"))


def test_a_loader_prints_as_its_call():
    loader = ip.Loader(small_source(), 8, seed=2, transform=AUGMENT, num_threads=3, shuffle=False)
    options = "transform=chain(random_resized_crop(6), normalize()), num_threads=3, shuffle=False"
    assert repr(loader) == f"Loader({SOURCE}, batch_size=8, seed=2, {options})"
    assert repr(ip.eval_batches(small_source(), 8)) == f"eval_batches({SOURCE}, batch_size=8, seed=0)"


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [None, ONE_DEVICE, MESH], ids=["default", "one device", "mesh"])
@pytest.mark.parametrize("photos", [False, True])
def test_a_used_loader_pickles(tmp_path, photos, sharding):
    source = ip.load(write_classes(tmp_path / "photos")) if photos else small_source()
    for make in (ip.Loader, ip.eval_batches):
        stream = make(source, 8, seed=1, transform=AUGMENT, sharding=sharding)
        first, copy = next(iter(stream)), pickle.loads(pickle.dumps(stream))
        assert repr(copy) == repr(stream) and copy.sharding == stream.sharding
        assert_same(next(iter(copy)), first)


@pytest.mark.parametrize("name", ["classification", "transfer", "lra", "color_mnist", "denoising"])
def test_a_recipe_pickles(tmp_path, name):
    write_idx(tmp_path / "default")
    data = getattr(ip.recipes, name)("mnist", batch_size=8)
    copy = pickle.loads(pickle.dumps(data))
    assert (
        copy.train.transform == data.train.transform
        and copy.eval().source.digest == data.eval().source.digest
    )


@pytest.mark.slow
def test_a_loader_reaches_a_process_with_other_devices(tmp_path):
    loaders = [
        ip.Loader(small_source(), 8, transform=ip.random_flip(), sharding=each) for each in (None, MESH)
    ]
    (tmp_path / "sent").write_bytes(b"".join(map(pickle.dumps, loaders)))
    program = """
import pickle, sys
file = open(sys.argv[1], "rb")
print(pickle.load(file)[5]["image"].tolist())
pickle.load(file)
"""
    result = python("-c", program, tmp_path / "sent")
    assert result.stdout == f"{loaders[0][5]['image'].tolist()}\n" and "this process lacks" in result.stderr
