"""A step that does not fit what reaches it is refused when the loader is made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline import support
from tests.helpers import ONE_DEVICE, assert_same, random_images, small_source, transformed
from tests.photos import write_classes


def on_images(change):
    return ip.map_examples(lambda example, key: {**example, "image": change(example["image"])})


TWO_VIEWS = on_images(lambda image: jnp.stack([image, image]))
EIGHT_VIEWS = on_images(lambda image: jnp.stack([image] * 8))
CHANNELS_FIRST = on_images(lambda image: image.transpose(2, 0, 1))
SCALED, UNSCALED = on_images(lambda image: image / 255), on_images(lambda image: image * 255)
RENAME_NOISY = ip.map_batch(
    lambda batch, key: {"image": batch["image"], "input": batch["noisy"]}, roles={"input": "tensor"}
)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((ip.normalize(), ip.normalize()), r"normalize\(\) takes .* -1 to 1. Normalize only once"),
        ((ip.normalize(), ip.random_flip(), ip.cutout(2), ip.color_jitter(hue=0.1)), "before normalize"),
        ((ip.normalize(), ip.map_batch(lambda batch, key: batch), ip.normalize()), "only once"),
        ((TWO_VIEWS, ip.random_flip()), r"random_flip takes images of shape \(B, H, W, C\), not \(8, 2, 8"),
        ((TWO_VIEWS, ip.cutout(2)), "cutout takes images"),
        ((on_images(jnp.ravel), ip.center_crop(2)), "center_crop takes images"),
        ((ip.resize(4), ip.normalize(), ip.random_crop(6)), "random_crop cannot cut 6 x 6 out of 4 x 4"),
        ((ip.grayscale(), ip.normalize(mean=(0.1, 0.2, 0.3))), "each of 1 channels"),
        ((ip.colorize(),), r"Put grayscale\(\) first"),
        ((ip.mixup(1.0),), "Put one_hot"),
        ((ip.one_hot(4), ip.one_hot(4)), "only once"),
        ((ip.map_examples(lambda example, key: example["image"]),), "must return a dict"),
        ((ip.add_noise(1.0), ip.random_flip()), "random_flip changes 'image' but not 'noisy'"),
        ((ip.add_noise(1.0), ip.maybe(ip.cutout(2))), "Put add_noise after it"),
        ((ip.grayscale(), ip.normalize(), ip.colorize()), "has put black at -1"),
        ((CHANNELS_FIRST, ip.random_flip()), r"not \(8, 3, 8, 8\).*loader.raw"),
        ((EIGHT_VIEWS, ip.random_flip()), r"not \(8, 8, 8, 8, 3\)"),
        ((SCALED, ip.normalize()), "within 1 of 0.*return them as uint8"),
        ((ip.normalize(), on_images(jnp.fliplr), ip.normalize()), "within 1 of 0"),
        ((on_images(jnp.sqrt), ip.color_jitter(brightness=0.1), SCALED, ip.normalize()), "normalize.* of 0"),
        ((ip.views(small=(ip.chain(SCALED, ip.normalize()), 1)),), "within 1 of 0"),
    ],
)
def test_a_step_that_does_not_fit_is_named_with_the_fix(steps, message):
    with pytest.raises(ValueError, match=message):
        ip.Loader(small_source(), 8, transform=ip.chain(*steps))


@pytest.mark.parametrize(
    "steps",
    [
        (ip.normalize(), on_images(lambda image: 127.5 * (image + 1)), ip.normalize()),
        (ip.normalize(mean=0, std=1 / 255), ip.color_jitter(brightness=0.1), ip.normalize()),
        (on_images(lambda image: image[..., 0]), ip.random_flip(), ip.normalize()),
        (on_images(lambda image: jnp.stack([image, image], axis=2)), ip.random_flip()),
        (on_images(lambda image: (image / 64).astype(np.uint8)), ip.normalize()),
        (SCALED, ip.views(small=(ip.chain(UNSCALED, ip.normalize()), 1))),
        (ip.grayscale(), ip.normalize(mean=0, std=1), ip.colorize()),
        (ip.add_noise(1.0), ip.map_examples(lambda example, key: {**example, "label": 0})),
        (ip.add_noise(1.0), RENAME_NOISY, ip.random_flip()),
    ],
)
def test_a_chain_that_is_right_gets_no_warning(steps, caplog):
    ip.Loader(small_source(), 8, transform=ip.chain(*steps))
    assert not caplog.records


def test_a_function_that_raises_does_so_as_the_loader_is_made():
    with pytest.raises(KeyError, match=r"(?s)images.*in map_examples.*loader.raw"):
        ip.Loader(small_source(), 8, transform=ip.map_examples(lambda example, key: example["images"]))


def test_a_function_that_needs_a_mapped_axis_runs_on_raw_batches():
    summed = ip.map_batch(lambda batch, key: {**batch, "count": jax.lax.psum(1, "copies")})
    with pytest.raises(NameError, match="mapped axis"):
        ip.Loader(small_source(), 8, transform=summed)
    raw, draws = ip.Loader(small_source(), 8, sharding=ONE_DEVICE).raw(0)
    counts = jax.vmap(lambda _: summed(raw, draws)["count"], axis_name="copies")(np.zeros(2))
    assert counts.tolist() == [2, 2]


@pytest.mark.parametrize(
    "steps",
    [
        (ip.add_noise(1.0), ip.normalize()),
        (ip.grayscale(), ip.normalize(), ip.colorize()),
        (CHANNELS_FIRST, ip.random_flip()),
        (SCALED, ip.normalize()),
    ],
)
def test_a_saved_chain_that_a_loader_refuses_still_runs_on_raw_batches(steps):
    functions = {str(id(step.fn)): step.fn for step in steps if isinstance(step, ip.map_examples)}
    saved = support.transform_to_json(ip.chain(*steps), lambda function: str(id(function)))
    transform = support.transform_from_json(saved, functions.get)
    with pytest.raises(ValueError):
        ip.Loader(small_source(), 8, transform=transform)
    raw, draws = ip.Loader(small_source(), 8, sharding=ONE_DEVICE).raw(0)
    assert len(jax.eval_shape(transform, raw, draws)["image"]) == 8


def test_the_checks_add_no_stage_and_read_nothing_for_a_batch(monkeypatch):
    source, reads = small_source(), []
    loader = ip.Loader(source, 8, transform=ip.chain(ip.normalize(), ip.one_hot(4)), sharding=ONE_DEVICE)
    loader[1]
    monkeypatch.setattr(
        source, "read", lambda ids, *more, read=source.read: reads.append(ids) or read(ids, *more)
    )
    for checker in (
        "execution.plan.trace",
        "sources.classes.LabelCheck.__call__",
        "transforms.state.ChainState.require_unscaled",
    ):
        monkeypatch.setattr(f"input_pipeline.{checker}", None)
    assert loader[0]["label"].shape == (8, 4) and list(map(len, reads)) == [8]
    assert [operation.name for operation in loader.runner().host.operations] == [
        "read",
        "normalize",
        "one_hot",
    ]


@pytest.mark.parametrize("recipe", [ip.recipes.classification, ip.recipes.denoising])
def test_a_recipe_normalizes_once_and_evaluates_on_the_same_scale(recipe):
    augment = ip.chain(ip.random_flip(), ip.normalize(mean=0, std=1))
    data = recipe({"train": small_source()}, batch_size=8, augment=augment, sharding=ONE_DEVICE)
    for batch in (data.train[0], next(iter(data.eval("train")))):
        assert 0 <= batch["image"].min() < 0.1 and 0.9 < batch["image"].max() < 1.001


@pytest.mark.parametrize("last", [ip.chain(), ip.normalize()])
def test_a_recipe_keeps_one_scale_where_a_function_undoes_a_normalize(last):
    augment = ip.chain(ip.normalize(mean=0, std=1), on_images(lambda image: 255 * image**0.9), last)
    data = ip.recipes.classification(
        {"train": small_source()}, batch_size=8, augment=augment, sharding=ONE_DEVICE
    )
    for batch in (data.train[0], next(iter(data.eval("train")))):
        assert -1.001 < batch["image"].min() < -0.9 and 0.9 < batch["image"].max() < 1.001


def test_another_transform_on_a_photo_loaders_raw_batch_is_applied_whole_or_refused(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"))
    raw, draws = ip.Loader(source, 8, transform=ip.resize(8), sharding=ONE_DEVICE).raw(0)
    scaled = ip.normalize()(raw, draws)
    np.testing.assert_allclose(scaled["image"], raw["image"] / 127.5 - 1, atol=1e-6)
    assert_same(ip.chain(ip.resize(8), ip.normalize())(raw, draws), scaled)
    with pytest.raises(ValueError, match=r"went through chain\(resize\(8\)\)"):
        jax.jit(ip.resize(4))(raw, draws)


@pytest.mark.parametrize("transform", [ip.color_jitter(hue=0.2), ip.maybe(ip.color_jitter(hue=0.2))])
def test_hue_on_four_channels_is_refused(transform):
    with pytest.raises(ValueError, match="cannot turn the hue of 4 channels"):
        transformed(transform, random_images(8, (8, 8, 4)))
