"""`sample_latents` draws from cached moments, and `adm_crop` frames the images that are encoded."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.native.binding import Job, find_bytes
from input_pipeline.support import adm_crop, transform_from_json, transform_to_json
from input_pipeline.transforms.noise import diffuse
from tests.helpers import ONE_DEVICE, random_images, transformed

COUNT, SHAPE = 16, (8, 8, 4)


def moments(sides=(2,), dtype=np.float32, std=0.25):
    """Example n has the mean n, and its mirror has n + 100."""
    mean = np.zeros((COUNT, 2, *SHAPE)) + (np.arange(COUNT)[:, None] + [0, 100])[..., None, None, None]
    mean = mean[:, : sides[0]] if sides else mean[:, 0]
    return {"latent_mean": mean.astype(dtype), "latent_std": np.full(mean.shape, std, dtype)}


def loader(*steps, fields=None, roles=None, **options):
    source = ip.from_arrays(moments() | {"label": np.arange(COUNT) % 4} | (fields or {}), roles=roles)
    return ip.Loader(source, COUNT, transform=ip.chain(*steps), **options)


def sides_and_noise(batch):
    offsets = np.asarray(batch["image"]) - np.asarray(batch["id"])[:, None, None, None]
    sides = np.round(offsets.mean(axis=(1, 2, 3)) / 100)
    return sides, (offsets - 100 * sides[:, None, None, None]) / 0.25


def test_each_visit_draws_a_side_and_fresh_noise():
    batches = loader(ip.sample_latents(scale=1))
    assert batches[0].keys() == {"id", "image", "label"}
    sides, noise = map(np.concatenate, zip(*(sides_and_noise(batches[n]) for n in range(16)), strict=True))
    assert set(sides) == {0, 1} and 0.4 < sides.mean() < 0.6
    assert abs(noise.mean()) < 0.02 and abs(noise.std() - 1) < 0.02
    assert np.abs(np.corrcoef(noise.reshape(len(noise), -1)) - np.eye(len(noise))).max() < 0.35


def test_a_seed_keeps_its_draws():
    sides, noise = sides_and_noise(loader(ip.sample_latents(scale=1))[3])
    assert sides.tolist() == [1, 0, 1, 1, 0, 0, 1, 1, 0, 1, 0, 0, 1, 0, 0, 1]
    np.testing.assert_allclose(noise[0, 0, 0], [-1.8961, 0.5401, 0.5854, 0.3516], atol=1e-3)


@pytest.mark.parametrize(
    ("sides", "dtype", "flip"),
    [((2,), np.float32, False), ((1,), np.float16, True), ((), jnp.bfloat16, True), ((), np.float64, True)],
)
def test_without_a_mirror_it_shifts_and_scales_the_images_own_latent(sides, dtype, flip):
    batch = loader(ip.sample_latents(0.5, 3, flip), fields=moments(sides, dtype, std=0))[0]
    assert (batch["image"].shape, batch["image"].dtype) == ((COUNT, *SHAPE), np.float32)
    assert (batch["image"] == (batch["id"][:, None, None, None] - 3) * 0.5).all()


def test_every_path_gives_the_same_batch():
    steps = ip.sample_latents(), diffuse("cosine", 50)
    usual = loader(*steps)
    saved = json.loads(json.dumps(transform_to_json(usual.transform, str)))
    assert transform_from_json(saved, str) == usual.transform
    others = [
        loader(*steps, sharding=ONE_DEVICE)[2],
        jax.jit(usual.transform)(*usual.raw(2)),
        usual.on_device().batch(2),
        loader(steps[0], ip.map_numpy(lambda example, _: example), steps[1])[2],
    ]
    for other in others:
        assert other.keys() == usual[2].keys()
        for name, values in usual[2].items():
            np.testing.assert_allclose(other[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_the_hosts_kernel_agrees_with_jax(dtype):
    generator, shape = np.random.default_rng(0), (COUNT, 2, 37, 41, 3)
    # These span float16's range, with its subnormal numbers.
    mean = generator.normal(size=shape) * 10.0 ** generator.integers(-8, 4, shape)
    fields = {"latent_mean": mean.astype(dtype), "latent_std": np.zeros(shape, np.float32)}
    exact = loader(ip.sample_latents(1), fields=fields)
    assert exact.raw(0)[1].steps_done == exact.transform.steps
    np.testing.assert_array_equal(exact[0]["image"], exact.on_device().batch(0)["image"])
    fields = {"latent_mean": np.zeros(shape, np.float32), "latent_std": np.ones(shape, dtype)}
    noise = loader(ip.sample_latents(2, 0.5), fields=fields)
    np.testing.assert_allclose(noise[0]["image"], noise.on_device().batch(0)["image"], rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("fault", [{"side": 1}, {"side": -1}, {"length": 5}, {"format_": 3}, {"rows": 2}])
def test_the_kernel_refuses_to_leave_its_arrays(fault):
    def attempt(side=0, length=4, format_=0, rows=1):
        row = np.array([bytes(16)], object)
        moment, out = (find_bytes(row), format_), np.zeros((rows, length), np.float32)
        draws = np.full(rows, side, np.int32), np.zeros((rows, 2), np.uint32)
        return Job("sample_latents", *moment, *moment, *draws, np.ones(2, np.float32), out).attempt()

    assert attempt() and not attempt(**fault)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shards_selections_and_joins_give_what_arrays_do(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("input_pipeline.store.columns._MAX_JOINED_BYTES", 0)
    arrays = ip.from_arrays(moments(dtype=dtype) | {"image_id": np.arange(COUNT)})
    keep = {"keep": list(moments()), "batch_size": 1, "sharding": ONE_DEVICE}
    store = arrays.map(lambda batch: {"image_id": batch["id"]}, tmp_path / "store", **keep)
    assert len(list((tmp_path / "store").glob("*.bin"))) > 1
    sources = [arrays, store, ip.concat(store.select("[:5]"), arrays.select("[5:]"))]
    first, *others = (ip.Loader(each, 8, transform=ip.sample_latents())[1]["image"] for each in sources)
    np.testing.assert_array_equal(others, [first, first])


def test_evaluation_pads_and_repeats():
    transform = ip.chain(ip.sample_latents(scale=1, flip=False), ip.add_noise(1.0))
    batches = ip.eval_batches(ip.from_arrays(moments()).select("[:5]"), 8, transform=transform)
    (first,), (second,) = batches, batches
    assert first["mask"].sum() == 5 and (first["noisy"] == second["noisy"]).all()
    np.testing.assert_allclose(first["image"].mean(axis=(1, 2, 3)), [0, 1, 2, 3, 4, 0, 0, 0], atol=0.1)


@pytest.mark.parametrize(
    "step",
    [
        *(ip.random_flip(), ip.random_crop(4), ip.resize(4), ip.random_rotate(10), ip.normalize()),
        *(ip.color_jitter(brightness=0.1), ip.grayscale(), ip.gaussian_blur(1.0), ip.rand_augment()),
        *(ip.cutout(2), ip.maybe(ip.random_flip()), ip.views(view=(ip.random_flip(), 2))),
        ip.chain(ip.map_examples(lambda x, _: {**x, "image": x["image"] / 2}), ip.random_flip()),
    ],
    ids=lambda step: step.steps[0].kind,
)
def test_steps_for_pixels_are_refused_after_it(step):
    with pytest.raises(ValueError, match="is for pixels, but sample_latents"):
        loader(ip.sample_latents(), step)


def test_a_function_may_turn_latents_back_into_pixels():
    decode = ip.map_examples(lambda x, _: {**x, "image": x["image"][..., :3].astype(np.uint8)})
    assert loader(ip.sample_latents(), decode, ip.random_flip(), ip.normalize())[0]["image"].shape[-1] == 3


def test_only_fields_that_describe_places_stop_it_from_mirroring():
    loader(
        ip.sample_latents(), fields={"embedding": np.ones((COUNT, 16, 16)), "token_mask": np.ones((COUNT, 8))}
    )
    boxes = {"boxes": np.ones((COUNT, 3, 4))}
    with pytest.raises(ValueError, match=r"not mirror 'boxes'.*flip=False"):
        loader(ip.sample_latents(), fields=boxes)
    loader(ip.sample_latents(flip=False), fields=boxes)
    loader(ip.sample_latents(), fields=boxes, roles={"boxes": "tensor"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"latent_std": np.ones((COUNT, *SHAPE))}, "floats of one shape"),
        (dict.fromkeys(moments(), np.ones((COUNT, 3, *SHAPE))), "floats of one shape"),
        (moments(dtype=np.int32), "floats of one shape"),
        (
            dict.fromkeys(["latent_mean", "latent_std"], np.ones((COUNT, 4, 8, 8), np.float32)),
            "channels first",
        ),
        (moments(std=-17), "If the field holds log variances"),
        ({"image": random_images(COUNT)}, "has one already"),
    ],
)
def test_other_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        loader(ip.sample_latents(), fields=fields)


@pytest.mark.parametrize("arguments", [{"scale": 0}, {"scale": (1, 2)}, {"shift": np.nan}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="scale must be one number above 0"):
        ip.sample_latents(**arguments)


@pytest.mark.parametrize(
    ("size", "halvings", "resized"),
    [((16, 16), 0, (16, 16)), ((10, 13), 0, (16, 21)), ((31, 23), 0, (22, 16)), ((72, 100), 2, (16, 22))],
)
def test_adm_crop_is_pillows(size, halvings, resized):
    images = random_images(2, (*size, 3))
    photo = Image.fromarray(images[0])
    for _ in range(halvings):
        photo = photo.resize((photo.width // 2, photo.height // 2), Image.Resampling.BOX)
    top, left = ((side - 16) // 2 for side in resized)
    expected = np.array(photo.resize(resized[::-1], Image.Resampling.BICUBIC), int)[top:, left:][:16, :16]
    as_photos = ip.as_source([{"image": Image.fromarray(each)} for each in (images[0], images[1, 1:])])
    (of_photos,) = ip.eval_batches(as_photos, 2, transform=adm_crop(16), sharding=ONE_DEVICE)
    for batch in (transformed(adm_crop(16), images), of_photos):
        assert np.abs(batch["image"][0] - expected).max() <= 1 + halvings
