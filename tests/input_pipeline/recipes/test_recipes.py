import jax
import numpy as np
import pytest
import tensorflow as tf

import input_pipeline as ip
from tests.helpers import assert_same, cifar10_files, random_images, small_source, write_files
from tests.photos import encoded, scene, write_classes


def whole_pass(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


@pytest.mark.parametrize(
    ("options", "shape", "dtype", "scale"),
    [({}, (32, 32, 1), "int32", 1), ({"normalize": True, "flatten": True}, (1024,), "float32", 255)],
)
def test_lra_gives_tensorflows_gray_in_the_benchmarks_splits(tmp_path, options, shape, dtype, scale):
    write_files(tmp_path, cifar10_files("binary"))
    data = ip.recipes.lra("cifar10", batch_size=8, data_dir=tmp_path, **options)
    batch, expected = (
        whole_pass(data.eval("validation")),
        ip.load("cifar10", "train[90%:]", data_dir=tmp_path)[:],
    )
    assert set(batch) == {"inputs", "targets", "id", "mask"} and batch["mask"].sum() == 10
    assert (batch["inputs"].shape[1:], batch["inputs"].dtype) == (shape, dtype)
    gray = tf.image.rgb_to_grayscale(expected["image"]).numpy().reshape(10, *shape)
    np.testing.assert_allclose(batch["inputs"][:10], gray / scale, rtol=1e-6)
    np.testing.assert_array_equal(batch["targets"][:10], expected["label"])


def test_lra_splits_a_generated_source():
    data = ip.recipes.lra(ip.pathfinder(32, level="easy", size=100), batch_size=8)
    assert [len(data.eval(split).source) for split in ("train", "validation", "test")] == [80, 10, 10]
    assert data.info.generated


def test_the_seven_colours():
    red, green, blue = np.eye(3)
    palette = np.array([red, green, red + green, blue, red + blue, green + blue, red + green + blue])
    gray = random_images(7000, (2, 2, 1))
    data = ip.recipes.color_mnist(
        {"train": ip.from_arrays({"image": gray, "label": np.zeros(7000, int)})}, batch_size=7000
    )
    first, second = jax.device_get([data.train[0], data.train[1]])
    expected = gray[first["id"]] / 255 * palette[first["color"]][:, None, None]
    np.testing.assert_allclose(first["image"], expected, rtol=1e-6)
    assert np.abs(np.bincount(first["color"]) - 1000).max() < 100 and first["image"].max() == 1
    by_id = [batch["color"][batch["id"].argsort()] for batch in (first, second)]
    assert np.mean(by_id[0] == by_id[1]) == pytest.approx(1 / 7, abs=0.02)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (ip.recipes.color_mnist, {}),
        (ip.recipes.denoising, {}),
        (ip.recipes.denoising, {"schedule": "linear"}),
    ],
)
def test_evaluation_is_the_same_at_any_seed_and_batch_size(recipe, options):
    source = small_source(160, (8, 8, 1))
    first, second = (recipe(source, seed=n, batch_size=8 * n, **options).eval("test") for n in (1, 2))
    assert_same(whole_pass(first), whole_pass(first))
    for name, values in whole_pass(first).items():
        np.testing.assert_allclose(values, whole_pass(second)[name], atol=1e-5)


def test_fixed_noise_is_gaussian_and_independent():
    source = ip.from_arrays({"image": random_images(64, (20, 20, 3))})
    loader = ip.recipes.denoising({"train": source}, 32, stddev=0.5, batch_size=64).train
    epochs = jax.device_get([loader[0], loader[1]])
    assert set(epochs[0]) == {"image", "noisy", "id"} and epochs[0]["image"].shape == (64, 32, 32, 3)
    assert np.abs(epochs[0]["image"]).max() <= 1
    noise = np.concatenate([(b["noisy"] - b["image"]).reshape(64, -1) for b in epochs]) / 0.5
    np.testing.assert_allclose([np.mean(noise**k) for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.04)
    assert np.abs(np.corrcoef(noise) - np.eye(128)).max() < 0.09  # between examples, and between epochs
    assert abs(np.mean(noise[:, 1:] * noise[:, :-1])) < 0.01


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_mean_and_variance_at_each_t(schedule):
    source = ip.from_arrays({"image": np.full((1, 16, 16, 1), 204, np.uint8)})  # 0.6 once normalized
    data = ip.recipes.denoising({"train": source}, schedule=schedule, timesteps=40, batch_size=8000)
    batch = jax.device_get(data.train[0])
    assert set(batch["t"]) == set(range(40))
    for t, share in enumerate(ip.recipes.noise_schedule(schedule, 40)):
        noisy, noise = batch["noisy"][batch["t"] == t], batch["noise"][batch["t"] == t]
        np.testing.assert_allclose(noisy, 0.6 * share**0.5 + (1 - share) ** 0.5 * noise, atol=1e-5)
        assert noisy.mean() == pytest.approx(0.6 * share**0.5, abs=0.02)
        assert noisy.var() == pytest.approx(1 - share, rel=0.03)


def test_the_schedules_are_the_published_ones():
    np.testing.assert_allclose(
        ip.recipes.noise_schedule("linear"), np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    )
    assert ip.recipes.noise_schedule("cosine")[499] == pytest.approx(0.4938, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"schedule": "cosin"}, "'cosine'"), ({"schedule": "linear", "stddev": 1}, "not both")],
)
def test_bad_noise_settings(options, message):
    with pytest.raises(ValueError, match=message):
        ip.recipes.denoising(small_source(), **options)


def test_lra_takes_a_folder_of_images_of_one_size(tmp_path):
    write_files(tmp_path / "set", {f"{n % 2}/{n}.png": encoded(scene(8, 8, n), "PNG") for n in range(10)})
    assert ip.recipes.lra(ip.load(tmp_path / "set"), batch_size=8).train[0]["inputs"].shape == (8, 8, 8, 1)
    with pytest.raises(ValueError, match="differ in size"):
        ip.recipes.lra(ip.load(write_classes(tmp_path / "photos")))


def source_with_maps(**fields):
    images = random_images(20, (24, 24, 3))
    columns = {"image": images, "label": np.arange(20) % 2, "segmentation": images[..., 0] % 3}
    return ip.from_arrays(columns | fields, roles={"segmentation": "label_map"})


def filters(transform):
    return [step.antialias for step in ip.support.steps_within(transform) if hasattr(step, "antialias")]


# Each recipe with arguments that make it resize, and the filters of release 0.2 in training and evaluation.
RESIZING = [
    ("classification", {"image_size": 8}, [False], [True]),
    ("transfer", {"crop_size": 8}, [False], [False]),
    ("lra", {"image_size": 8}, [False], [False]),
    ("color_mnist", {"image_size": 8}, [False], [False]),
    ("denoising", {"image_size": 8}, [False], [False]),
    ("contrastive", {"image_size": 8}, [False], [False]),
    ("segmentation", {}, [False], []),
    ("segmentation", {"short_side": 8}, [True], [True]),
]


@pytest.mark.parametrize(("name", "options", "training", "evaluation"), RESIZING)
def test_a_recipe_antialiases_unless_it_is_asked_for_release_0_2s_steps(name, options, training, evaluation):
    recipe, sources = getattr(ip.recipes, name), {"train": source_with_maps()}
    old = recipe(sources, batch_size=8, antialias=False, **options)
    assert (filters(old.train.transform), filters(old.eval("train").transform)) == (training, evaluation)
    new = recipe(sources, batch_size=8, **options)
    assert False not in filters(new.train.transform) + filters(new.eval("train").transform)


@pytest.mark.parametrize(("name", "options"), [("Recipe", {}), *(each[:2] for each in RESIZING[:-1])])
def test_a_recipe_takes_roles(name, options, tmp_path):
    source = source_with_maps(bbox=np.ones((20, 4), np.float32))
    for split in ("train", "test"):
        source.save(tmp_path / "set" / split)
    for data in (tmp_path / "set", source, {"train": source}):
        recipe = getattr(ip.recipes, name)(data, batch_size=8, roles={"bbox": "tensor"}, **options)
        assert recipe.train.source.info.roles["bbox"] == "tensor"


@pytest.mark.parametrize("recipe", [ip.recipes.classification, ip.recipes.contrastive])
def test_arrays_whose_size_differs_between_splits_need_an_image_size(recipe):
    sources = {
        split: ip.from_arrays({"image": np.zeros((8, side, side, 3), np.uint8), "label": np.arange(8) % 2})
        for split, side in (("train", 16), ("test", 12))
    }
    with pytest.raises(ValueError, match="Give image_size"):
        recipe(sources, batch_size=8)
    assert recipe(sources, image_size=8, batch_size=8).eval_splits == ("test",)
