"""The compiled loops for one CPU device, against the plain transforms under `jit`."""

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.execution.device import OnDevice
from input_pipeline.loading.loader import runner_of
from tests.helpers import ONE_DEVICE, assert_same, python, small_source, write_idx
from tests.photos import encoded, scene, write_classes

pytestmark = pytest.mark.optimized

SCALE = ip.normalize(mean=0.4, std=0.2)
CHAINS = {
    "nothing": [],
    "scale": [SCALE],
    "shift": [ip.random_crop((11, 13), pad=4), ip.random_flip(), SCALE],
    "often all padding": [ip.random_flip(), ip.random_crop(3, pad=15), ip.random_flip(), SCALE],
    "crops of crops": [
        ip.random_crop(9),
        ip.random_flip(),
        ip.random_crop(8, pad=2),
        ip.center_crop(7),
        SCALE,
    ],
    "bit": [ip.resize(40), ip.random_crop(32), ip.random_flip(), SCALE, ip.one_hot(4), ip.mixup(0.5)],
    "shrink": [ip.resize(short_side=4), ip.random_flip(), ip.random_crop(5, pad=3), SCALE],
    "boxes": [ip.random_resized_crop((6, 17)), ip.one_hot(4), SCALE, ip.mixup(1.0, per_example=True)],
}


def loader_of(source, steps, batch_size=15, **options):
    return ip.Loader(source, batch_size, transform=ip.chain(*steps), sharding=ONE_DEVICE, **options)


def is_fused(loader):
    return not any(isinstance(stage, OnDevice) for stage in runner_of(loader).stages)


def assert_equals_plain(loader, tolerance):
    plain = jax.jit(loader.transform)
    for step, batch in enumerate(loader.iterate(stop=35)):
        assert_same(batch, loader[step])
        for name, values in plain(*loader.raw(step)).items():
            np.testing.assert_allclose(batch[name], values, atol=tolerance, rtol=0, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", CHAINS)
def test_a_fused_chain_equals_the_plain_one(name, channels):
    loader = loader_of(small_source(shape=(11, 13, channels)), CHAINS[name])
    assert is_fused(loader)
    assert_equals_plain(loader, 1e-5 if name in ("bit", "shrink", "boxes") else 0)


def test_photos_are_normalized_and_mixed_by_the_same_loops(tmp_path):
    by_channel = ip.normalize(mean=(0.1, 0.5, 0.9), std=(0.2, 0.3, 0.4))
    steps = [ip.random_resized_crop(16), by_channel, ip.one_hot(2), ip.mixup(1.0)]
    loader = loader_of(ip.load(write_classes(tmp_path / "photos")), steps, 4)
    assert is_fused(loader)
    assert_equals_plain(loader, 1e-5)


@pytest.mark.parametrize(
    "steps",
    [
        [ip.random_flip()],
        [SCALE, ip.random_crop(8, pad=1)],
        [ip.resize(4, antialias=True), SCALE],
        [ip.random_crop(6), ip.resize(9), SCALE],
        [SCALE, ip.one_hot(4), ip.cutmix(1.0)],
    ],
)
def test_other_chains_take_the_plain_path(steps):
    assert not is_fused(loader_of(small_source(), steps))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([SCALE, ip.mixup(1.0)], "one-hot"),
        ([ip.random_crop(9), SCALE], "9 x 9"),
        ([ip.normalize(mean=(0, 1))], "3 channels"),
    ],
)
def test_mistakes_get_the_same_messages(steps, message):
    with pytest.raises(ValueError, match=message):
        next(iter(loader_of(small_source(), steps)))


def test_memory_is_not_reused_while_anything_holds_a_batch():
    loader = loader_of(small_source(shape=(16, 16, 4)), CHAINS["shift"], 16)
    held = {}
    for step, batch in enumerate(loader.iterate(stop=1000)):
        if step % 100 == 0:
            held[step] = np.asarray(batch["image"])[1:] if step % 200 else batch["image"]
    for step, images in held.items():
        np.testing.assert_array_equal(images[-1], loader[step]["image"][-1])


def test_a_batch_may_be_donated():
    loader = loader_of(small_source(), CHAINS["scale"], 16)
    double = jax.jit(lambda batch: jax.tree.map(lambda rows: 2 * rows, batch), donate_argnums=0)
    for step, batch in enumerate(loader.iterate(stop=40)):
        assert_same(double(batch), {name: 2 * rows for name, rows in loader[step].items()})
    assert loader[0]["id"].max() < 40


@pytest.mark.slow
def test_after_preparing_no_loader_needs_numba(tmp_path):
    write_idx(tmp_path / "default", count=1000)
    (tmp_path / "photo.jpg").write_bytes(encoded(scene(160, 160)))
    program = """
import sys, input_pipeline as ip
from input_pipeline.native import binding as calling
sources = ip.load("mnist"), ip.from_files([sys.argv[1]] * 1000)
prepared = calling._loaded.cache_info().currsize
for source in sources:
    next(iter(ip.Loader(source, 8, transform=ip.chain(ip.random_crop(20), ip.normalize()))))
print(calling._loaded.cache_info().currsize - prepared, "numba" in sys.modules)
"""
    assert python("-c", program, tmp_path / "photo.jpg").stdout.startswith("0 ")
    assert python("-c", program, tmp_path / "photo.jpg").stdout.endswith(" False\n")


def test_a_users_transfer_guard_does_not_stop_the_loader():
    loader = ip.Loader(small_source(), 8, transform=ip.normalize(), sharding=ONE_DEVICE)
    with jax.transfer_guard("disallow_explicit"):
        batch = next(iter(loader))
    assert_same(batch, loader[0])


def test_a_threads_own_x64_setting_does_not_narrow_a_batch():
    large = np.full(8, 1 << 40)
    source = ip.from_arrays({"image": small_source().column("image")[:8], "large": large})
    jax.config.update("jax_enable_x64", True)
    try:
        batches = iter(ip.Loader(source, 8, transform=ip.normalize(), sharding=ONE_DEVICE))
        first = next(batches)
        with jax.enable_x64(False):
            second = next(batches)
        assert first["large"].tolist() == second["large"].tolist() == large.tolist()
    finally:
        jax.config.update("jax_enable_x64", False)
