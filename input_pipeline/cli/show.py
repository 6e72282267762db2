"""The `show` command, which draws a page of a source or a training batch as a contact sheet."""

import sys
from argparse import Namespace

import jax
import numpy as np
from PIL import Image, ImageOps

from input_pipeline.cli.arguments import default_source, loader_of, names_a_loader
from input_pipeline.display.examples import Example, stored_examples
from input_pipeline.images.contact_sheet import contact_sheet
from input_pipeline.loading.preview import batch_examples
from input_pipeline.schema import BOXES, holds_latents, whole_number

_THUMBNAIL_SIDE = 160
_COLUMNS = 8


def show(args: Namespace) -> None:
    """Draws a contact sheet of labelled examples into an image file.

    By default it draws one page of the examples as they are stored, with `--batch-size` examples per page.
    With `--recipe`, it draws that recipe's training batch at `--step`. With `FILE.py:NAME`, it draws the
    batch of your own loader or recipe, which keeps its own data, batch size and seed.

    Views, paired images and label maps are drawn beside their image. Boxes and keypoints are drawn on it.
    """
    step = whole_number("--step", args.step or 0)
    draw = _draw_batch if args.recipe or names_a_loader(args) else _draw_page
    draw(args, step).save(args.out)
    print(f"Wrote {args.out}")


def _draw_batch(args: Namespace, step: int) -> Image.Image:
    loader = loader_of(args)
    # Batches are drawn at full size, except for detection, whose images are usually very large.
    side = 2 * _THUMBNAIL_SIDE if BOXES in loader.source.info.roles else sys.maxsize
    return _sheet(batch_examples(loader.source, loader.transform, jax.device_get(loader[step]), side))


def _draw_page(args: Namespace, page: int) -> Image.Image:
    source = default_source(args)
    info = source.info
    if holds_latents(info):
        raise ValueError(
            f"{info.name} holds latents. To see them, decode some as docs/guides/cache-latents.md shows."
        )
    if "image" not in info.fields:
        raise ValueError(f"There is no image to draw: {info.name} has only {', '.join(info.fields)}.")
    count = whole_number("--batch-size", args.batch_size, least=1)
    start = whole_number("--step", page, below=-(-len(source) // count)) * count
    ids = np.arange(start, min(start + count, len(source)))
    if info.encoded:
        side = 2 * _THUMBNAIL_SIDE if BOXES in info.roles else _THUMBNAIL_SIDE
        return _sheet(stored_examples(source, ids, side), fit_to=side)
    return _sheet(stored_examples(source, ids, 2 * _THUMBNAIL_SIDE))


def _sheet(examples: list[Example], fit_to: int | None = None) -> Image.Image:
    """Lays each example's tiles side by side, in cells of the largest tile's size.

    With `fit_to`, each tile is first fitted into a square of that side.
    """
    pictures = [tile.picture for example in examples for tile in example.tiles]
    if fit_to:
        pictures = [ImageOps.pad(picture, (fit_to, fit_to), color="white") for picture in pictures]
    width, height = np.max([picture.size for picture in pictures], axis=0)
    cells = np.ones((len(pictures), height, width, 3), np.float32)
    for cell, picture in zip(cells, pictures, strict=True):
        cell[: picture.height, : picture.width] = np.asarray(picture) / 127.5 - 1
    titles = []
    for caption, (first, *others) in examples:
        titles += [f"{first.title} {caption}".lstrip(), *(tile.title for tile in others)]
    tiles_each = len(examples[0].tiles)
    columns = tiles_each * min(len(examples), max(_COLUMNS // tiles_each, 1))
    return contact_sheet(cells, titles, columns=columns)
