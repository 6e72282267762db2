"""Noisy images with their clean originals, for denoisers and diffusion models."""

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, normalizing, sizing
from input_pipeline.recipes.splits import Data, class_info, split_sources
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import colorize, normalize
from input_pipeline.transforms.geometry import Size
from input_pipeline.transforms.noise import add_noise, diffuse

# ColorMNIST: digits in seven colours, for learning representations.


def color_mnist(
    name: Data = "mnist",
    *,
    image_size: Size | None = None,
    crop: bool = False,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Batches of "image", float32 on 0 to 1, with "label" where the source has one.

    Gray images are painted, and get "color" as `colorize` gives it: afresh each epoch in training, and
    fixed in evaluation. Others keep their own colours. The arguments are `denoising`'s.
    """
    sources = split_sources(name, data_dir=data_dir)
    shape, info = sources.image_shape, sources["train"].info
    painting = colorize() if shape[-1] == 1 else chain()
    transform = chain(sizing(shape, image_size, crop), normalize(mean=0, std=1), painting)
    return Recipe(
        sources,
        info=class_info(sources) if "label" in info.fields else info,
        train_transform=transform,
        eval_transform=transform,
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )


# Noisy images with their clean originals, for denoisers and diffusion models.


def denoising(
    name: Data,
    image_size: Size | None = None,
    *,
    crop: bool = False,
    stddev: float | None = None,
    schedule: str | None = None,
    timesteps: int = 1000,
    augment: Transform | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
) -> Recipe:
    """Batches of "image", float32 on -1 to 1, and "noisy", with "label" where the source has one.

    Noise is fresh for each example and epoch in training, and the same at every evaluation.

    Args:
        name: As for `classification`; labels are not needed.
        image_size: Resizes to this first.
        crop: Whether to cut the middle of each image to that aspect, instead of squashing it.
        stddev: The fixed noise level; 1.0 unless given.
        schedule: "linear" or "cosine", in place of a fixed level. Batches then also hold "t" and
            "noise", and noisy = sqrt(a) * image + sqrt(1 - a) * noise for a = noise_schedule(...)[t].
        timesteps: How many values "t" takes.
        augment: Applied in training, before the noise.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and noise.
        data_dir: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
    """
    if schedule is not None and stddev is not None:
        raise ValueError("Give either stddev, for a fixed noise level, or schedule; not both.")
    level = 1.0 if stddev is None else stddev
    noise = add_noise(level) if schedule is None else diffuse(schedule, timesteps)
    sources = split_sources(name, data_dir=data_dir)
    sized = sizing(sources.image_shape, image_size, crop)
    info, (augment, scaling) = sources["train"].info, normalizing(augment or chain())
    return Recipe(
        sources,
        info=class_info(sources) if "label" in info.fields else info,
        train_transform=chain(sized, augment, noise),
        eval_transform=chain(sized, scaling, noise),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
