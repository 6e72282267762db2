"""Which stages a chain is cut into, and that every executor takes the same warp."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.execution.device import OnDevice
from input_pipeline.loading.loader import runner_of
from input_pipeline.schema import ImageField
from input_pipeline.transforms.base import GeometricStep
from input_pipeline.transforms.warp import Resampling
from tests.helpers import ONE_DEVICE, assert_same, random_images, small_source, write_files
from tests.photos import encoded, write_classes

BIT = ip.chain(ip.resize(12), ip.random_crop(8), ip.normalize(), ip.one_hot(4), ip.mixup(1.0))


@pytest.mark.parametrize(
    ("photos", "sharding", "names"),
    [
        (False, None, ["read", "transfer", "transform"]),
        (False, ONE_DEVICE, ["warp", "read", "transform", "one_hot", "mixup", "transfer"]),
        (True, None, ["warp", "read", "decode and crop", "transfer", "transform"]),
        (True, ONE_DEVICE, ["warp", "read", "decode, crop and normalize", "one_hot", "mixup", "transfer"]),
    ],
)
def test_the_stages_pickle_and_make_the_batch(tmp_path, photos, sharding, names):
    source = ip.load(write_classes(tmp_path / "photos")) if photos else small_source()
    loader = ip.Loader(source, 8, transform=BIT, sharding=sharding)
    expected, runner = loader[2], runner_of(loader)
    assert [stage.name for stage in runner.stages] == names
    rows, keys = runner.sampler.plan(range(2, 3))
    rows = {"id": rows["id"]}
    for stage in pickle.loads(pickle.dumps(runner.stages)):
        rows = stage(*rows) if isinstance(stage, OnDevice) else stage(rows, keys)
    assert_same(rows, expected)


class random_upside_down(GeometricStep):
    """No executor has heard of it."""

    def move(self, warp, rng):
        return warp.flipped(down=rng.integers("flip", 2) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("start", [ip.chain(), ip.resize((18, 22))], ids=["as it is", "resized"])
def test_every_executor_follows_a_new_geometric_step(tmp_path, start):
    images = random_images(8, (9, 11, 3))
    write_files(tmp_path, {f"{n}.png": encoded(image, "PNG") for n, image in enumerate(images)})
    arrays, photos = ip.from_arrays({"image": images}), ip.from_files(sorted(tmp_path.glob("*.png")))

    def batch(source, sharding, *last):
        steps = start, ip.random_crop(7), ip.random_flip(), ip.random_crop(8, pad=3), *last
        transform = ip.chain(*steps, ip.normalize(mean=0, std=1))
        return 255 * np.asarray(ip.Loader(source, 16, transform=transform, sharding=sharding)[0]["image"])

    upright, turned = batch(arrays, None), batch(arrays, None, random_upside_down())
    flipped = np.abs(turned - upright).max(axis=(1, 2, 3)) > 1
    assert 3 < flipped.sum() < 13
    expected = np.where(flipped[:, None, None, None], upright[:, ::-1], upright)
    for source, sharding, tolerance in (
        (arrays, None, 1e-3),
        (arrays, ONE_DEVICE, 1e-3),
        (photos, ONE_DEVICE, 1),
    ):
        np.testing.assert_allclose(batch(source, sharding, random_upside_down()), expected, atol=tolerance)


class stray_crop(GeometricStep):
    def move(self, warp, rng):
        return warp.cropped(rng.integers("top", 9) - 4, 5, (6, 6))


class stray_box(GeometricStep):
    def move(self, warp, rng):
        return warp.resized((6, 6), Resampling.BILINEAR, (rng.integers("top", 30) - 9, 5, 4, 99))


class halved(ip.normalize):
    def change(self, images, rng):
        return super().change(images, rng) / 2


@pytest.mark.parametrize(
    "steps", [(stray_crop(), ip.normalize()), (stray_box(), ip.normalize()), (halved(),)]
)
def test_the_paths_agree_on_a_step_that_strays(steps):
    loader = ip.Loader(small_source(), 32, transform=ip.chain(*steps), sharding=ONE_DEVICE)
    np.testing.assert_allclose(
        loader[0]["image"], jax.jit(loader.transform)(*loader.raw(0))["image"], atol=1e-5
    )


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE])
def test_a_field_follows_by_its_role(sharding):
    images = random_images(8)
    source = ip.from_arrays({"image": images, "twin": images, "other": images})
    fields = {**source.info.fields, "twin": ImageField(*source.info.fields["twin"])}
    source.info = dataclasses.replace(source.info, fields=fields)
    transform = ip.chain(ip.random_crop(8, pad=2), ip.random_flip(), ip.normalize(mean=0, std=1))
    batch = ip.Loader(source, 8, transform=transform, sharding=sharding, shuffle=False)[0]
    np.testing.assert_allclose(255 * batch["image"], batch["twin"], atol=1e-3)
    assert (batch["other"] == images).all() and (batch["twin"] != images).any()


def test_arrays_of_any_strides_give_their_pixels():
    images = random_images(8, (9, 11))
    transform = ip.chain(ip.random_crop(7), ip.normalize())
    batches = (
        ip.Loader(ip.from_arrays({"image": each}), 8, transform=transform, sharding=ONE_DEVICE)[0]
        for each in (images, np.asfortranarray(images))
    )
    assert_same(*batches)
