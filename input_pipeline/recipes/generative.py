"""Recipes for generative models: ColorMNIST, and noisy images or latents with their clean originals."""

import dataclasses

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, resize_if_needed, text_for_evaluation, with_normalization
from input_pipeline.recipes.splits import Data, SplitSources, split_sources, with_text_in_each
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import colorize, normalize
from input_pipeline.transforms.geometry import Size
from input_pipeline.transforms.latents import sample_latents
from input_pipeline.transforms.noise import add_noise, diffuse
from input_pipeline.transforms.text import tokenize


def color_mnist(
    name: Data = "mnist",
    *,
    image_size: Size | None = None,
    crop: bool = False,
    antialias: bool | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Makes ColorMNIST: digits in seven colours, for representation learning.

    Gray images are painted by `colorize`. Training draws new colours in each epoch, and evaluation always has
    the same ones. Images that are not gray keep their own colours.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. Labels are not needed.
        image_size: If given, the images are resized to this size, as in `denoising`.
        crop: Whether to crop to the aspect ratio of `image_size`, as in `denoising`.
        antialias: Whether resizing antialiases when it shrinks, as in `denoising`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from 0 to 1. They also have `"color"`, from 0 to
        6, if the images were painted, and `"label"` if the data has labels.

    Raises:
        ValueError: If the images differ in size and there is no `image_size`.
    """
    sources = split_sources(name, data_dir=data_dir, roles=roles, box_format="")
    shape = sources.image_shape
    resizing = resize_if_needed(shape, image_size, crop=crop, antialias=antialias)
    painting = colorize() if shape[-1] == 1 else chain()
    transform = chain(resizing, normalize(mean=0, std=1), painting)
    return Recipe(
        sources,
        info=sources.info,
        train_transform=transform,
        eval_transform=transform,
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


def denoising(
    name: Data,
    image_size: Size | None = None,
    *,
    crop: bool = False,
    stddev: float | None = None,
    schedule: str | None = None,
    timesteps: int = 1000,
    augment: Transform | None = None,
    text: tokenize | None = None,
    antialias: bool | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Makes pairs of noisy and clean images, for denoisers and diffusion models.

    Training draws new noise at each visit. Evaluation always has the same noise.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. Labels are not needed.
        image_size: If given, the images are first resized to this size: the side of a square, or
            `(height, width)`.
        crop: Whether to crop the centre of each image to the aspect ratio of `image_size`, instead of
            stretching the image.
        stddev: The standard deviation of the noise, if there is no `schedule`. The default is 1.
        schedule: `"linear"` or `"cosine"`, to draw a noise level for each example. Batches then also have a
            uniformly drawn `"t"` and standard normal `"noise"`. With
            `a = noise_schedule(schedule, timesteps)[t]`, `"noisy"` is
            `sqrt(a) * image + sqrt(1 - a) * noise`.
        timesteps: The number of values that `"t"` takes.
        augment: A transform to apply in training, after the resize and before the noise.
        text: A `tokenize` step, to add tokens to the batches. Evaluation uses each example's first caption,
            and never drops it. Held-out splits without captions are left out, as in `siglip`.
        antialias: Whether resizing antialiases when it shrinks. With `crop`, it always does.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, and `"noisy"`. They also have
        `"label"` if the data has labels.

    Raises:
        ValueError: If both `stddev` and `schedule` are given, or if the images differ in size and there is no
            `image_size`.
    """
    if schedule is not None and stddev is not None:
        raise ValueError("Give either stddev, for a fixed noise level, or schedule; not both.")
    level = 1.0 if stddev is None else stddev
    noise = add_noise(level) if schedule is None else diffuse(schedule, timesteps)
    sources, train_text, eval_text = _with_text(
        split_sources(name, data_dir=data_dir, roles=roles, box_format=""), text
    )
    resizing = resize_if_needed(sources.image_shape, image_size, crop=crop, antialias=antialias)
    augment, scaling = with_normalization(augment or chain())
    return Recipe(
        sources,
        info=sources.info,
        train_transform=chain(resizing, augment, noise, train_text),
        eval_transform=chain(resizing, scaling, noise, eval_text),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


def latent_diffusion(
    name: Data,
    latents: sample_latents | None = None,
    *,
    schedule: str = "cosine",
    timesteps: int = 1000,
    text: tokenize | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Makes pairs of noisy and clean latents from a cache, such as `python -m train.latents` writes.

    Training draws a new latent and new noise at each visit. Evaluation always has the same ones, and never
    uses the mirror image.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. It must have the fields that `sample_latents` needs.
        latents: The `sample_latents` step. The default has Stable Diffusion's scale, and flips.
        schedule: The noise schedule, `"linear"` or `"cosine"`, as in `denoising`.
        timesteps: The number of values that `"t"` takes.
        text: A `tokenize` step, as in `denoising`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.

    Returns:
        A `Recipe` whose batches have the scaled latent as `"image"`, with `"noisy"`, `"noise"` and `"t"`.

    Raises:
        ValueError: If the data holds no latents.
    """
    latents = sample_latents() if latents is None else latents
    if not isinstance(latents, sample_latents):
        raise ValueError(f"latents must be a step such as ip.sample_latents(scale=0.18215), not {latents!r}.")
    noise = diffuse(schedule, timesteps)
    sources, train_text, eval_text = _with_text(split_sources(name, data_dir=data_dir), text)
    return Recipe(
        sources,
        info=sources.info,
        train_transform=chain(latents, noise, train_text),
        eval_transform=chain(dataclasses.replace(latents, flip=False), noise, eval_text),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


def _with_text(sources: SplitSources, text: tokenize | None) -> tuple[SplitSources, Transform, Transform]:
    """Returns the splits that `text` can take, and the steps that give training and evaluation tokens."""
    if text is None:
        return sources, chain(), chain()
    for_evaluation = text_for_evaluation(text)
    return with_text_in_each(sources, text.field), text, for_evaluation
