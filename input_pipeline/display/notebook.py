"""A source, a loader, the result of `eval_batches` or a recipe displays itself at the end of a notebook cell.

It shows a summary, and up to 16 examples with their labels and ids. Label maps are painted over their images,
and boxes are outlined. An example's paired images and views are shown side by side.

- **A source** shows its name, size, fields, classes and origin. The examples are spread over the whole
  source, and are drawn as they are stored.
- **A loader or `eval_batches`** also shows the batch size, order, seed and transform. The examples are the
  first rows of step 0, after the transform.
- **A recipe** also shows the size of each split and the evaluation transform. The examples are the first rows
  of training step 0.

The summary reads no examples, so it has no class counts. `python -m input_pipeline info` prints those, and
`python -m input_pipeline show` draws a whole batch at any step.

**Cost.** Only the examples that are shown are read, together with their partners under `mixup` or `cutmix`.
The whole batch is made if the chain contains a `map_batch`, or mixes rows before a `map_numpy`. The work is
done on this process's CPU and advances no iterator, so one process of several can display a loader alone.

**Drawing.** `normalize` is undone. The contrast is stretched where the values of black and white are unknown:
in high-bit-depth or float images without a `pixel_range`, and after a function of yours that rescales the
pixels. If a function of yours changes the labels, the captions show numbers instead of class names.

Data without images has only the summary. If the examples cannot be drawn, the reason is shown in their place.
"""

# Captions are HTML text, so the browser finds a font for any script. The styles are inline, because notebooks
# strip style sheets from untrusted output. They set no colour, so the text follows the theme.

import base64
import html
import io
from collections.abc import Callable, Iterable

from input_pipeline.display.examples import (
    Example,
    Readable,
    Tile,
    spatial_names,
    spread_ids,
    stored_examples,
)
from input_pipeline.display.summary import Line, describe

Draw = Callable[[], tuple[str, list[Example]]]  # Returns a sentence about some examples, and the examples.

TILE_SIDE = 112  # In pixels.

_MAX_EXAMPLES, _MAX_TILES = 16, 24
_MAX_LINE_LENGTH, _MAX_CAPTION_LENGTH = 1000, 80
_MAX_PNG_BYTES = 6000  # A tile that would take more becomes a JPEG.


def examples_that_fit(tiles_each: int) -> int:
    """Returns how many examples to show, given the number of tiles that each one has."""
    return max(1, min(_MAX_EXAMPLES, _MAX_TILES // max(tiles_each, 1)))


def source_html(source: Readable, size: int) -> str:
    """Returns a source's summary, and some examples from all over it."""
    info = source.info

    def draw() -> tuple[str, list[Example]]:
        if "image" not in info.fields:
            return "", []
        ids = spread_ids(size, examples_that_fit(len(spatial_names(info))))
        return f"{len(ids)} of {size:,} examples, as stored", stored_examples(source, ids, TILE_SIDE)

    return summary_html(f"Source {info.name}", [("examples", f"{size:,}"), *describe(info)], draw)


def summary_html(title: str, lines: Iterable[Line], draw: Draw) -> str:
    """Returns a summary, and below it the examples that `draw` gives, or the reason why it failed.

    Every argument is plain text, which this function escapes.
    """
    rows = "".join(
        f'<div style="display:flex"><div style="flex:0 0 9em;opacity:0.75">{_text(heading)}</div>'
        f'<div style="min-width:0">{_text(text)}</div></div>'
        for heading, text in lines
    )
    try:
        note, examples = draw()
        grid = "".join(map(_example_html, examples))
    except Exception as error:
        reason = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        note, grid = f"The examples could not be drawn. {reason}", ""
    below = f'<div style="margin:8px 0 4px">{_text(note)}</div>' if note else ""
    if grid:
        below += f'<div style="display:flex;flex-wrap:wrap;font-size:12px;line-height:1.3">{grid}</div>'
    # The two classes keep MathJax 2 and 3 from typesetting a name such as "$x$".
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere;line-height:1.5">'
        f"<div><b>{_text(title)}</b></div>{rows}{below}</div>"
    )


def _example_html(example: Example) -> str:
    lines = _shortened_lines(example.caption)
    caption = "".join(f'<div dir="auto" style="text-align:left">{line}</div>' for line in lines)
    tiles = "".join(map(_tile_html, example.tiles))
    gap = 6 if len(example.tiles) == 1 else 16
    return (
        f'<div style="margin:0 {gap}px 10px 0;max-width:{len(example.tiles) * (TILE_SIDE + 2)}px">'
        f'<div style="display:flex;flex-wrap:wrap">{tiles}</div>{caption}</div>'
    )


def _shortened_lines(caption: str) -> list[str]:
    """Returns a caption's first two lines and its last, which has the id, as HTML."""
    *label, last = caption.split("\n")
    return [_text(line, _MAX_CAPTION_LENGTH) for line in (*label[:2], last)]


def _tile_html(tile: Tile) -> str:
    file, kind = io.BytesIO(), "png"
    tile.picture.save(file, kind)
    if file.tell() > _MAX_PNG_BYTES:
        file, kind = io.BytesIO(), "jpeg"
        tile.picture.save(file, kind, quality=85)
    address = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    longest = max(tile.picture.size)
    width, height = (max(1, side * TILE_SIDE // longest) for side in tile.picture.size)
    # The outline shows where a white or a black image ends on a page of the same colour.
    style = "display:block;margin:0;outline:1px solid #8884"
    if longest < TILE_SIDE:
        style += ";image-rendering:pixelated"
    return (
        f'<div style="width:{TILE_SIDE}px;margin:0 2px 2px 0">'
        f'<div style="height:{TILE_SIDE}px;display:flex;align-items:flex-end">'
        f'<img src="{address}" alt="" width="{width}" height="{height}" style="{style}"></div>'
        f'<div style="opacity:0.75">{_text(tile.title, _MAX_CAPTION_LENGTH)}</div></div>'
    )


def _text(text: str, max_length: int = _MAX_LINE_LENGTH) -> str:
    """Shortens and escapes text. A file's name may hold surrogates, which a notebook could not save."""
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return html.escape(text.encode(errors="replace").decode())
