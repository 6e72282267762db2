"""Policies, views and NumPy functions keep every promise, for arrays and for photos."""

import json
import pickle
import time

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline import support
from input_pipeline.execution import warping
from tests.helpers import ONE_DEVICE, assert_same, small_source
from tests.photos import write_classes


def tint(example, generator):
    return {**example, "image": example["image"] // generator.integers(1, 4, 3, np.uint8)}


CROP = ip.chain(ip.random_resized_crop(12), ip.random_flip())
COLOURS = ip.chain(
    ip.maybe(ip.color_jitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1), p=0.8),
    ip.maybe(ip.grayscale(), p=0.2),
    ip.maybe(ip.gaussian_blur()),
)
CHAINS = {
    "policy": ip.chain(CROP, ip.rand_augment(), ip.normalize(), ip.random_erasing(noise=True)),
    "views": ip.chain(ip.views(big=(ip.chain(CROP, COLOURS), 2), small=(ip.resize(5), 3)), ip.normalize()),
    "function": ip.chain(ip.map_numpy(tint), CROP, ip.trivial_augment(), ip.normalize()),
}


@pytest.fixture(params=["arrays", "photos"])
def source(request, tmp_path):
    if request.param == "photos":
        return ip.load(write_classes(tmp_path / "photos", per_class=5))
    return small_source(10, (16, 20, 3))


def assert_close(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_a_batch_depends_on_nothing_but_its_step(source, name):
    alone = ip.Loader(source, 8, seed=3, transform=CHAINS[name], sharding=ONE_DEVICE, num_threads=1)
    spread = ip.Loader(source, 8, seed=3, transform=CHAINS[name], num_threads=3)
    with alone.iterate() as batches, spread.iterate() as resumed:
        next(batches)
        resumed.set_state(batches.get_state())
        wanted = next(batches)
        assert_close(next(resumed), wanted)
    assert_close(jax.jit(lambda *pair: spread.transform(*pair))(*spread.raw(1)), wanted)
    assert_same(pickle.loads(pickle.dumps(spread))[1], spread[1])
    passed = list(ip.eval_batches(source, 8, transform=CHAINS[name]).as_numpy())
    assert np.concatenate([x["id"][x["mask"]] for x in passed]).tolist() == list(range(10))


@pytest.mark.parametrize("side", [160, 149])
def test_large_pictures_are_scaled_as_small_ones(source, side):
    """They are written past the cache, where their size allows."""
    large, scaling = ip.chain(ip.resize(side), ip.solarize()), ip.normalize(mean=(0.4, 0.5, 0.6), std=0.2)
    for steps in (large, ip.views(image=(large, 2)), ip.resize(side))[: 2 + source.info.encoded]:
        plain, scaled = (
            ip.Loader(source, 3, transform=x, sharding=ONE_DEVICE)[0]
            for x in (steps, ip.chain(steps, scaling))
        )
        np.testing.assert_allclose(
            scaled["image"], (plain["image"] / 255 - np.array([0.4, 0.5, 0.6])) / 0.2, atol=1e-5
        )


def test_each_view_has_its_own_draws_from_one_decoding(tmp_path, without_our_decoder, monkeypatch):
    decoded, plain = [], warping.decode
    monkeypatch.setattr(warping, "decode", lambda *given, **more: decoded.append(1) or plain(*given, **more))
    source = ip.load(write_classes(tmp_path / "photos"))
    batch = ip.Loader(source, 8, transform=ip.views(big=(CROP, 2), small=(ip.center_crop(5), 3)))[0]
    assert {k: v.shape[1:] for k, v in batch.items() if v.ndim > 1} == {
        "big": (2, 12, 12, 3),
        "small": (3, 5, 5, 3),
    }
    assert (batch["big"][:, 0] != batch["big"][:, 1]).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(
        batch["small"][:, 2], ip.Loader(source, 8, transform=ip.center_crop(5))[0]["image"]
    )
    assert len(decoded) == 16


def test_a_function_sees_whole_photos_and_a_generator_for_each_visit(tmp_path):
    def measure(example, generator):
        sides = np.array(example["image"].shape)
        return {**example, "sides": sides, "drawn": generator.random(), "image": example["image"][::2]}

    source = ip.load(write_classes(tmp_path / "photos", per_class=4))
    batch = ip.Loader(source, 16, transform=ip.chain(ip.map_numpy(measure), ip.center_crop(9)))[0]
    assert len(set(batch["drawn"].tolist())) == 16
    for number, sides, image in zip(batch["id"].tolist(), batch["sides"], batch["image"], strict=True):
        whole = source[number]["image"]
        top, left = ((side - 9) // 2 for side in whole[::2].shape[:2])
        assert tuple(sides) == whole.shape and (image == whole[::2][top : top + 9, left : left + 9]).all()
    with pytest.raises(ValueError, match="a crop or a resize must follow"):
        ip.Loader(source, 8, transform=ip.map_numpy(measure))[0]


def draw(example, generator):
    return {**example, "drawn": generator.integers(1000)}


@pytest.mark.parametrize("place", [lambda step: ip.chain(ip.normalize(), step), lambda step: ip.maybe(step)])
def test_a_function_runs_on_the_host_wherever_it_stands(place):
    loader = ip.Loader(
        small_source(), 8, transform=ip.chain(place(ip.map_numpy(tint_floats)), ip.random_flip())
    )
    assert "callback" not in str(jax.make_jaxpr(loader.transform)(*loader.raw(0)))
    assert len(loader.raw(0)[1].steps_done) == len(loader.transform.steps) - 1


def tint_floats(example, generator):
    return {**example, "image": example["image"][..., ::-1]}


def test_a_function_is_refused_under_jit_and_draws_as_in_a_loader_outside_it():
    step, raw = ip.map_numpy(draw), ip.Loader(small_source(), 8).raw(0)
    assert_same(step(*raw), ip.Loader(small_source(), 8, transform=step)[0])
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(step)(*raw)


def test_a_function_after_jax_steps_works_under_a_users_mesh_and_never_sees_padding():
    def note(example, generator):
        seen.append(int(example["id"]))
        return example

    seen, mixing = [], ip.chain(ip.one_hot(4), ip.cutmix(1.0))
    wanted = list(ip.eval_batches(small_source(13), 8, transform=mixing).as_numpy())
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        batches = ip.eval_batches(small_source(13), 8, transform=ip.chain(mixing, ip.map_numpy(note)))
        assert_same(jax.device_get(batches.runner().make(1)), wanted[1])
    assert sorted(seen[1:]) == list(range(8, 13))


def test_functions_see_text_and_pass_it_on_but_batches_hold_none(tmp_path):
    def shout(example, generator):
        return {**example, "loud": example["caption"].upper() + "!"}

    def measure(example, generator):
        return {**example, "length": len(example["loud"]) + len(example["blob"])}

    fields = {"caption": ["a cat", "a big dog"], "blob": [b"1", b"22"]}
    ip.from_arrays({"image": small_source(2)[:]["image"], **fields}).save(tmp_path / "store")
    steps = ip.map_numpy(shout), ip.normalize(), ip.cutout(2), ip.map_numpy(measure)
    batch = ip.Loader(ip.load(tmp_path / "store"), 8, transform=ip.chain(*steps), shuffle=False)[0]
    assert batch.keys() == {"id", "image", "length"} and batch["length"].tolist() == [7, 12] * 4
    with pytest.raises(ValueError, match="a batch holds numbers"):
        ip.Loader(small_source(), 8, transform=ip.map_numpy(lambda x, _: {**x, "label": "cat"}))


def test_a_function_that_changes_a_shared_field_in_one_view_leaves_the_next_view_its_own():
    def count(example, generator):
        example["counts"] += 1
        return {**example, "seen": example["counts"]}

    source = ip.from_arrays({"image": small_source(8)[:]["image"], "counts": np.zeros((8, 2), np.float32)})
    batch = ip.Loader(source, 8, transform=ip.views(a=(ip.map_numpy(count), 2)))[0]
    assert (batch["a/seen"] == 1).all() and not batch["counts"].any()


def test_a_function_may_bring_photos_to_one_size_itself_but_not_wrap_or_take_the_mask(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"))
    corner = ip.map_numpy(lambda example, _: {**example, "image": example["image"][:9, :9]})
    assert ip.Loader(source, 8, transform=ip.chain(corner, ip.random_flip()))[0]["image"].shape == (
        8,
        9,
        9,
        3,
    )
    wider = ip.map_numpy(lambda x, _: {**x, "image": x["image"] + np.int64(300)} if x["id"] else x)
    with pytest.raises(ValueError, match="at first it gave uint8"):
        ip.Loader(small_source(), 8, transform=wider)[0]
    with pytest.raises(ValueError, match="Use another name"):
        ip.Loader(small_source(), 8, transform=ip.map_numpy(lambda x, _: {**x, "mask": x["image"]}))


def test_a_recipes_policy_stays_on_the_host_whatever_the_labels_and_the_scaling():
    source = ip.from_arrays({"image": small_source()[:]["image"], "label": np.arange(40)[:, None] % 4})
    options = {"augment": ip.chain(ip.random_flip(), ip.normalize(std=0.2)), "policy": ip.rand_augment()}
    loader = ip.recipes.classification({"train": source}, batch_size=8, **options).train
    assert ip.rand_augment() in loader.raw(0)[1].steps_done and loader[0]["label"].shape == (8,)


def on_numpy_images(change):
    return ip.map_numpy(lambda example, _: {**example, "image": change(example["image"])})


@pytest.mark.parametrize("first", [0, 5, 255])
def test_a_function_that_scales_before_normalize_is_refused_however_dark_the_first_example(first):
    source = ip.from_arrays({"image": np.full((8, 4, 4, 3), first, np.uint8)})
    scaling = on_numpy_images(lambda image: image / 255)
    with pytest.raises(ValueError, match="Leave the scaling to normalize"):
        ip.Loader(source, 8, transform=ip.chain(scaling, ip.normalize()))
    ip.Loader(source, 8, transform=ip.chain(on_numpy_images(np.float32), ip.normalize()))


def test_a_function_that_scales_photos_is_refused_unless_another_undoes_it(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"))
    scaling = on_numpy_images(lambda image: image[:8, :8] / 255)
    with pytest.raises(ValueError, match="Leave the scaling to normalize"):
        ip.Loader(source, 8, transform=ip.chain(scaling, ip.random_flip(), ip.normalize()))
    undoing = ip.map_batch(lambda batch, _: {**batch, "image": batch["image"] * 255})
    ip.Loader(source, 8, transform=ip.chain(scaling, undoing, ip.normalize()))


def test_a_flip_after_a_function_that_puts_channels_first_is_refused():
    channels_first = on_numpy_images(lambda image: image.transpose(2, 0, 1))
    with pytest.raises(ValueError, match="before the step that reshapes them"):
        ip.Loader(small_source(), 8, transform=ip.chain(channels_first, ip.random_flip()))


@pytest.mark.parametrize("name", CHAINS)
def test_a_workdir_can_keep_them(name):
    saved = json.dumps(support.transform_to_json(CHAINS[name], lambda function: function.__name__))
    assert support.transform_from_json(json.loads(saved), globals().get) == CHAINS[name]


def test_a_function_after_a_choice_sees_the_fields_in_the_sources_order():
    names, seen = ["image", *"zyxwvutsrq"], set()
    source = ip.from_arrays(
        {name: np.zeros((8, 4, 4, 3) if name == "image" else 8, np.uint8) for name in names}
    )
    noting = ip.map_numpy(lambda example, _: seen.add(tuple(k for k in example if k != "id")) or example)
    ip.Loader(source, 8, transform=ip.chain(ip.maybe(ip.solarize()), noting))[0]
    assert seen == {tuple(names)}


def test_a_function_may_return_text_as_an_array_but_no_integer_that_would_wrap():
    source = ip.from_arrays({"x": np.arange(8), "name": np.array(list("abcdefgh"))})
    copying = ip.map_numpy(lambda example, _: {name: np.array(value) for name, value in example.items()})
    assert ip.Loader(source, 8, transform=copying)[0].keys() == {"x", "id"}
    with pytest.raises(ip.DataError, match="does not fit a batch's int32"):
        ip.Loader(source, 8, transform=ip.map_numpy(lambda *_: {"hash": np.int64(2**40)}))[0]


def test_an_iterator_may_be_collected_inside_a_function():
    source, held = ip.from_arrays({"x": np.arange(64)}), []
    waiting = ip.Loader(source, 8, transform=ip.map_numpy(lambda example, _: time.sleep(0.01) or example))
    dropping = ip.map_numpy(lambda example, _: held.clear() or example)
    held.append(waiting.iterate())
    next(held[0])
    assert ip.Loader(source, 8, transform=dropping, shuffle=False)[0]["x"].tolist() == list(range(8))
    assert not held
