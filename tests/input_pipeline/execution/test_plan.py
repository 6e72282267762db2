"""Where the host stops in a chain, and that finishing a chain there changes nothing for the user."""

import json

import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, assert_same, python, random_images, small_source
from tests.photos import write_classes

pytestmark = pytest.mark.optimized

SCALE = ip.normalize(mean=0.4, std=0.2)
SHIFT = [ip.random_crop((11, 13), pad=4), ip.random_flip(), SCALE]
BIT = [ip.resize(12), ip.random_crop(8), SCALE, ip.one_hot(4), ip.mixup(1.0)]
NOTHING = ip.map_numpy(lambda example, _: example, name="nothing")


def loader_of(source, steps, batch_size=8, sharding=ONE_DEVICE):
    return ip.Loader(source, batch_size, transform=ip.chain(*steps), sharding=sharding)


def stages_of(loader, raw=False):
    runner = loader.runner(raw=raw)
    return [operation.name for operation in runner.host.operations[1:]] + ["jit"] * runner.device.runs_jit


@pytest.mark.parametrize(
    ("steps", "on_one_cpu", "elsewhere"),
    [
        (BIT, ["crop and resize, and normalize", "one_hot", "mixup"], ["jit"]),
        ([SCALE, ip.random_crop(8, pad=1)], ["jit"], ["jit"]),
        ([ip.resize(6), ip.resize(9), SCALE], ["jit"], ["jit"]),
        ([ip.random_flip(), ip.solarize(), SCALE], ["crop and resize", "augment", "normalize"], None),
        ([ip.maybe(ip.random_rotate(9)), SCALE], ["maybe", "normalize"], None),
        ([SCALE, ip.gaussian_blur()], ["jit"], ["jit"]),
        ([SCALE, ip.cutout(2), NOTHING, ip.random_flip()], ["normalize", "cutout", "nothing", "jit"], None),
    ],
)
def test_the_host_runs_a_chain_up_to_its_last_host_step(steps, on_one_cpu, elsewhere):
    assert stages_of(loader_of(small_source(), steps)) == on_one_cpu
    assert stages_of(loader_of(small_source(), steps, sharding=None)) == (
        elsewhere or [*on_one_cpu[:-1], "jit"]
    )


def test_photos_take_the_same_executor_with_and_without_raw(tmp_path):
    loader = loader_of(ip.load(write_classes(tmp_path / "photos")), BIT)
    assert stages_of(loader) == ["decode and crop, and normalize", "one_hot", "mixup"]
    assert stages_of(loader, raw=True) == ["decode and crop"]
    for step, batch in enumerate(loader.iterate(stop=3)):
        for name, values in jax.jit(loader.transform)(*loader.raw(step)).items():
            np.testing.assert_allclose(batch[name], values, atol=1e-5, rtol=0, strict=True)


@pytest.mark.parametrize("steps", [SHIFT, BIT, [ip.random_flip(), ip.rand_augment(), SCALE]])
def test_steps_that_are_fetched_together_equal_those_made_alone(steps):
    loader = loader_of(small_source(shape=(11, 13, 3)), steps, 15)
    for step, batch in enumerate(loader.iterate(stop=35)):
        assert_same(batch, loader[step])


class halved(ip.normalize):
    def change(self, images, rng):
        return super().change(images, rng) / 2


def test_a_subclass_does_not_get_its_parents_kernel():
    assert np.abs(loader_of(small_source(), [halved()])[0]["image"]).max() <= 0.5


def test_arrays_of_any_strides_give_their_pixels():
    images, steps = random_images(8, (9, 11)), [ip.random_crop(7), SCALE]
    assert_same(
        *(loader_of(ip.from_arrays({"image": x}), steps)[0] for x in (images, np.asfortranarray(images)))
    )


@pytest.mark.slow
def test_a_first_photo_batch_enters_few_files(tmp_path):
    program = """
import json, pathlib, sys, threading, input_pipeline as ip
source, root, entered = ip.load(sys.argv[1]), str(pathlib.Path(ip.__file__).parent), set()
def note(frame, event, _):
    entered.add(frame.f_code.co_filename)
sys.setprofile(note), threading.setprofile(note)
transform = ip.chain(ip.random_resized_crop(16), ip.random_flip(), ip.normalize())
next(iter(ip.Loader(source, 8, transform=transform)))
sys.setprofile(None)
print(json.dumps([name for name in list(entered) if name.startswith(root)]))
"""
    photos = write_classes(tmp_path / "photos")
    assert len(json.loads(python("-c", program, photos).stdout)) <= 22


def test_memory_is_not_reused_while_anything_holds_a_batch():
    loader = loader_of(small_source(shape=(16, 16, 4)), SHIFT, 16)
    held = {}
    for step, batch in enumerate(loader.iterate(stop=1000)):
        if step % 100 == 0:
            held[step] = np.asarray(batch["image"])[1:] if step % 200 else batch["image"]
    for step, images in held.items():
        np.testing.assert_array_equal(images[-1], loader[step]["image"][-1])


def test_a_batch_may_be_donated():
    loader = loader_of(small_source(), [SCALE], 16)
    double = jax.jit(lambda batch: jax.tree.map(lambda rows: 2 * rows, batch), donate_argnums=0)
    for step, batch in enumerate(loader.iterate(stop=40)):
        assert_same(double(batch), {name: 2 * rows for name, rows in loader[step].items()})
    assert loader[0]["id"].max() < 40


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
