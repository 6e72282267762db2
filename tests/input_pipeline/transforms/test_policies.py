"""Each operation gives its source's pixels, and each space draws its source's operations."""

import collections

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import stats

import input_pipeline as ip
from benchmarks.policies import ours
from benchmarks.policies.definitions import BIG_VISION
from tests.helpers import random_images, small_source, transformed
from tests.photos import scene

SPACES = [*ours.POLICIES, "others"]
HEIGHT, WIDTH, DRAWS = 112, 120, 10_000
MOVES, FACTORS = list(BIG_VISION)[:5], list(BIG_VISION)[5:9]


def assert_near(space, photo):
    assert {key: x for key, x in ours.shares_near(space, photo, 3).items() if x < 0.99} == {}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.slow
def test_operations_are_as_their_sources(space):
    assert_near(space, scene(HEIGHT, WIDTH) - 12 + random_images(1, (HEIGHT, WIDTH, 3))[0] // 10)


@pytest.mark.parametrize("space", SPACES)
def test_operations_are_as_their_sources_on_real_photos(space, real_data):
    for path in sorted(real_data.glob("imagenet-sample/train/*/*"))[::50]:
        assert_near(space, np.asarray(Image.open(path).convert("RGB").resize((WIDTH, HEIGHT))))


def test_operations_on_gray_images_are_as_pillows():
    assert_near("torchvision", scene(41, 41)[..., :1].copy())


def amounts_drawn(space, side):
    amounts = collections.defaultdict(list)
    for name, amount, *_ in (found := ours.drawn(ours.POLICIES[space], DRAWS, side)):
        amounts[name].append(amount)
    return {name: np.array(each) for name, each in amounts.items()}, found


def assert_shares(amounts, odds):
    assert amounts.keys() == odds.keys()
    counts = np.array([len(amounts[name]) for name in odds])
    assert (
        stats.chisquare(counts, counts.sum() * np.array([*odds.values()]) / sum(odds.values())).pvalue > 1e-3
    )
    assert all(abs(np.sign(amounts[name]).mean()) < 0.12 for name in MOVES)


def test_timm_applies_half_of_its_draws_at_a_noisy_magnitude():
    amounts, found = amounts_drawn("timm", 200)
    assert_shares(amounts, {**dict.fromkeys(BIG_VISION.keys() - {"Cutout"}, 1), "Identity": 15})
    strengths = {
        name: abs(amounts[name]) / most for name, most in zip(MOVES, (30, 0.3, 0.3, 90, 90), strict=True)
    }
    strengths |= {name: abs(amounts[name] - 1) / 0.9 for name in FACTORS}
    strengths |= {"Solarize": 1 - amounts["Solarize"] / 256, "SolarizeAdd": amounts["SolarizeAdd"] / 110}
    for name, each in strengths.items():
        assert (each.mean(), each.std()) == pytest.approx((0.9, 0.05), abs=0.012), name
    assert np.median(amounts["Posterize"]) == 1 and len(found) == 2 * DRAWS
    assert {x[2:] for x in found if x.name in MOVES} == {("BILINEAR", 128), ("BICUBIC", 128)}


@pytest.mark.parametrize(
    ("space", "wanted", "fill"),
    [
        ("big_vision", BIG_VISION, 128),
        (
            "torchvision",
            dict(zip(MOVES, (9, 0.09, 0.09, 30, 30), strict=True))
            | dict.fromkeys(FACTORS, (0.73, 1.27))
            | {"Posterize": 7, "Solarize": 178.5, "AutoContrast": 0, "Equalize": 0, "Identity": 0},
            0,
        ),
    ],
)
def test_the_other_spaces_apply_every_draw_at_one_magnitude(space, wanted, fill):
    amounts, found = amounts_drawn(space, 224)
    assert_shares(amounts, dict.fromkeys(wanted, 1))
    for name, values in wanted.items():
        assert np.unique(abs(amounts[name]).round(3)) == pytest.approx(np.ravel(values)), name
    assert {x[2:] for x in found if x.name in MOVES} == {("NEAREST", fill)} and len(found) == 2 * DRAWS


def test_trivial_augment_draws_one_operation_at_any_strength():
    amounts, found = amounts_drawn("trivial_augment", 224)
    odds = dict.fromkeys(BIG_VISION.keys() - {"Cutout", "SolarizeAdd"}, 31) | dict.fromkeys(MOVES, 30)
    assert_shares(amounts, odds | {"Identity": 36, "Solarize": 30, "Invert": 1})
    for name, most in zip(MOVES, (135, 0.99, 0.99, 32, 32), strict=True):
        assert abs(amounts[name]).max() == pytest.approx(most) and len(np.unique(amounts[name])) == 60
    assert set(amounts["Posterize"]) == set(range(2, 9)) and len(found) == DRAWS


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bicubic", "nearest"])
@pytest.mark.parametrize("size", [(16, 64), (32, 128), (112, 64)])
def test_resizing_is_as_pillows_for_arrays_and_photos(method, size):
    image, step = scene(48, 64) - 12 + random_images(1, (48, 64, 3))[0] // 10, ip.resize(size, method=method)
    wanted = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling[method.upper()]), int)
    photos = ip.as_source([{"image": image}], mixed_sizes=True)
    for found in (transformed(step, image[None]), ip.Loader(photos, 8, transform=step)[0]):
        assert (np.abs(found["image"][0] - wanted) <= 2).mean() > 0.99


def test_nearest_takes_the_later_pixel_on_a_border():
    """Pillow's rounding errors take either."""
    row = np.arange(48, dtype=np.uint8).reshape(1, 1, 48, 1).repeat(5, axis=1)
    found = transformed(ip.resize((5, 20), method="nearest"), row)["image"][0, 0, :, 0]
    assert found.tolist() == [(2 * n + 1) * 48 // 40 for n in range(20)]


def test_area_resizing_weighs_pixels_by_their_overlap():
    image, step = random_images(1, (9, 12, 3)), ip.resize((6, 5), method="area")
    wanted = image[0].repeat(6, axis=0).repeat(5, axis=1).reshape(6, 9, 5, 12, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(transformed(step, image)["image"][0], wanted, atol=1)
    photos = ip.as_source([{"image": image[0]}], mixed_sizes=True)
    np.testing.assert_allclose(ip.Loader(photos, 8, transform=step)[0]["image"][0], wanted, atol=1.01)


def test_erasing_takes_one_box_of_the_right_share_from_half_of_the_images():
    erased = transformed(ip.random_erasing(), random_images(600, (20, 30, 1)))["image"][..., 0] == 0
    heights, widths, areas = (
        erased.any(axis=2).sum(axis=1),
        erased.any(axis=1).sum(axis=1),
        erased.sum((1, 2)),
    )
    assert (heights * widths == areas).all() and (areas > 0).mean() == pytest.approx(0.5, abs=0.06)
    assert 0.01 < areas[areas > 0].min() / 600 < 0.04 and 0.3 < areas.max() / 600 < 0.37


def test_choices_keep_their_odds_and_mixing_is_chosen_for_a_whole_batch():
    dark = np.full((1000, 2, 2, 3), (10, 20, 30), np.uint8)
    choice = ip.one_of(ip.chain(), ip.solarize(0), ip.maybe(ip.grayscale(), p=0.5), weights=(1, 1, 2))
    levels, counts = np.unique(transformed(choice, dark)["image"][:, 0, 0, 0], return_counts=True)
    assert levels.tolist() == [10, 18, 245] and counts / 1000 == pytest.approx([0.5, 0.25, 0.25], abs=0.05)
    mixing = ip.chain(ip.one_hot(4), ip.one_of(ip.mixup(8.0), ip.cutmix(8.0)))
    batches = ip.Loader(small_source(), 8, transform=mixing).as_numpy(stop=12)
    assert {frozenset((x["image"] % 1 != 0).any(axis=(1, 2, 3))) for x in batches} == {
        frozenset([False]),
        frozenset([True]),
    }


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ip.rand_augment(space="tim"), "Did you mean 'timm'"),
        (lambda: ip.rand_augment(magnitude=15), "0 to 10"),
        (lambda: ip.resize(4, method="cubic"), "bicubic"),
        (lambda: ip.solarize(0.5), "level from 0 to 255"),
        (lambda: ip.maybe(ip.random_flip), "Call ours"),
        (lambda: ip.chain(ip.normalize(), ip.rand_augment()), "before normalize"),
        (lambda: ip.maybe(ip.normalize()), "Scale all"),
        (lambda: ip.maybe(ip.center_crop(4)), "Make every choice give one"),
        (lambda: ip.random_scale(0.5, 2), "crop"),
        (lambda: ip.chain(ip.random_scale(0.5, 2), ip.random_crop(8)), "pad_if_needed"),
        (lambda: ip.chain(ip.center_crop((4, 6)), ip.random_quarter_turn()), "square"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(make, words):
    with pytest.raises(ValueError, match=words):
        ip.Loader(small_source(), 8, transform=make())


@pytest.mark.parametrize("sigma", [0.1, 0.5, 1, 2, 8])
@pytest.mark.parametrize("before", [ip.chain(), ip.map_batch(lambda batch, _: batch)], ids=["host", "jit"])
def test_a_blur_equals_pillows(sigma, before):
    images = random_images(1, (20, 30, 3))
    blurred = transformed(ip.chain(before, ip.gaussian_blur(sigma)), images)["image"][0]
    np.testing.assert_array_equal(blurred, Image.fromarray(images[0]).filter(ImageFilter.GaussianBlur(sigma)))
