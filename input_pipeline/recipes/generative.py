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
    """Makes ColorMNIST: digits in seven colours, for learning representations.

    Gray images are painted by `colorize`. Their colours are drawn afresh each epoch in training, and are
    fixed in evaluation. Other images keep their own colours. The arguments are those of `denoising`.

    Returns:
        A recipe whose batches have "image", float32 on 0 to 1, "color" if the images were painted, and
        "label" if the source has one.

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

    Noise is fresh for each example and epoch in training, and the same at every evaluation.

    Args:
        name: As for `classification`. Labels are not needed.
        image_size: Resizes the images to this size first.
        crop: Whether to cut the middle of each image to that aspect ratio, instead of squashing it.
        stddev: The fixed noise level. The default is 1.0.
        schedule: "linear" or "cosine", in place of a fixed level. Batches then also hold "t" and
            "noise", and noisy = sqrt(a) * image + sqrt(1 - a) * noise for a = noise_schedule(...)[t].
        timesteps: How many values "t" takes.
        augment: Applied in training, before the noise.
        text: Adds tokens. Evaluation takes each example's first caption, and drops none.
        antialias: Whether squashing averages when it shrinks. With `crop`, resizing always does.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and noise.
        data_dir: As for `load`.
        roles: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.

    Returns:
        A recipe whose batches have "image", float32 on -1 to 1, "noisy", and "label" if the source has one.

    Raises:
        ValueError: If both `stddev` and `schedule` are given, or the images differ in size and there is no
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
    takes the mirror image. The arguments after the first two are those of `denoising`.

    Args:
        name: As for `classification`. It must have the fields that `sample_latents` takes.
        latents: The step that samples, flips and scales. The default is Stable Diffusion's, with flips.

    Returns:
        A recipe whose batches have the scaled latent as "image", and "noisy", "noise" and "t".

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
