"""Transforms print as the call that made them, compare by it, and pickle."""

import dataclasses
import functools
import pickle

import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import assert_same, small_source
from tests.released.pins import jiggle

CALLS = [
    "add_noise(0.5)",
    "alternating_flip()",
    "center_crop((4, 6))",
    "chain(random_crop(32, pad=4), random_flip(), normalize())",
    "color_jitter(contrast=0.2, hue=0.1)",
    "colorize()",
    "cutmix(1.0, per_example=True)",
    "cutout(3)",
    "gaussian_blur(1.5)",
    "grayscale()",
    "large_scale_jitter(64, scale=(0.5, 2))",
    "map_batch(jiggle, name='mine')",
    "map_examples(jiggle)",
    "map_numpy(jiggle, parallel=True)",
    "maybe(grayscale(), p=0.2)",
    "mixup(0.2)",
    "normalize(mean=(0.1, 0.2, 0.3), std=1)",
    "normalize(dtype='bfloat16')",
    "map_examples(jiggle, roles=(('image', 'image'),))",
    "one_hot(10)",
    "one_of(mixup(0.8), cutmix(1.0), weights=(1, 2))",
    "rand_augment(space='big_vision')",
    "random_crop(8)",
    "random_erasing(noise=True)",
    "random_quarter_turn()",
    "random_rotate(10)",
    "random_scale(0.5, high=2.0, method='area')",
    "random_vertical_flip()",
    "random_flip()",
    "random_resized_crop(224, scale=(0.5, 1.0), antialias=False)",
    "resize(16)",
    "resize_with_pad((4, 6), centered=False)",
    "resize(short_side=256)",
    "sample_latents(0.5, flip=False)",
    "solarize()",
    "tokenize(word_tokenizer(100), length=8, end='yes', end_token=1)",
    "trivial_augment()",
    "views(large=(resize(8), 2), small=(resize(4), 3))",
]


def made(call):
    return eval(call, {**vars(ip), "jiggle": jiggle, "word_tokenizer": ip.recipes.word_tokenizer})


@pytest.mark.parametrize("call", CALLS)
def test_a_transform_is_its_call(call):
    transform = made(call)
    assert isinstance(transform, ip.Transform) and repr(transform) == call
    assert {transform, pickle.loads(pickle.dumps(transform)), made(call)} == {transform}
    assert [other for other in CALLS if made(other) == transform] == [call]


def test_every_public_transform_is_among_them():
    kinds = {
        name
        for name in ip.__all__
        if isinstance(kind := getattr(ip, name), type) and issubclass(kind, ip.Transform)
    }
    assert kinds - {call.partition("(")[0] for call in CALLS} == {"Transform"}


def test_a_transform_cannot_change():
    means = np.array([0.25, 0.5, 0.75])
    transform = ip.normalize(mean=means, std=[1, 1, 1])
    means[0] = 0
    assert repr(transform) == "normalize(mean=array([0.25, 0.5 , 0.75]), std=(1, 1, 1))"
    assert (
        len({transform, pickle.loads(pickle.dumps(transform)), ip.normalize(mean=means, std=(1, 1, 1))}) == 2
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        transform.mean = 0


def test_a_callable_with_no_hash_still_goes_under_jit():
    @dataclasses.dataclass
    class Shift:
        by: np.ndarray

        def __call__(self, batch, key):
            return {**batch, "image": batch["image"] + self.by}

    assert ip.map_batch((shift := Shift(np.ones(3))).__call__) == ip.map_batch(shift.__call__)
    for function in (Shift(np.ones(3)), functools.partial(jiggle)):
        loader = ip.Loader(small_source(), 8, transform=ip.map_batch(function))
        assert_same(jax.jit(loader.transform)(*loader.raw(0)), loader[0])
