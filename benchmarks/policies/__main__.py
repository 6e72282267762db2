"""Compares each augmentation policy with its source, and times RandAugment on the host and under `jit`.

```sh
python -m benchmarks.policies PHOTOS --page docs/reference/benchmark-tables.md
```

**Pixels** are compared on 24 photos at 224 pixels, for each operation at up to four strengths. The reference
is Pillow, or for big_vision its definition in TensorFlow. The figure is that of the worst photo and
operation. big_vision's shears differ where a position lies halfway between two pixels, because TensorFlow's
rounding takes either. The row "others" is for blur and solarize.

**Draws** for 10,000 examples are compared with what timm and torchvision themselves draw, so they need those
packages, and with big_vision's table. The operations' shares get a chi-squared test. Each operation's
strengths get a Kolmogorov-Smirnov test, and the table gives the smallest p-value.

The second table times timm's RandAugment on arrays, at batch 64. On a GPU or TPU, it times that device.
"""

import argparse
import collections
import importlib.util
from pathlib import Path

import jax
import numpy as np
from scipy import stats

import input_pipeline as ip
from benchmarks.pages import write_block
from benchmarks.policies import ours, places, theirs

_SIDE, _DRAWS, _AMOUNTS = 224, 10_000, 4


def _pixels(space: str, photos: np.ndarray) -> str:
    found = [each for photo in photos for each in ours.shares_near(space, photo, _AMOUNTS).items()]
    worst = (
        min((share, x.name) for (where, x), share in found if where == place) for place in ("host", "jit")
    )
    return " | ".join(f"{share:.2%} ({name})" if share < 0.9999 else f"{share:.2%}" for share, name in worst)


def _draws(space: str) -> str:
    if space not in ours.POLICIES or not (space == "big_vision" or importlib.util.find_spec("timm")):
        return " | "
    own, other = (collections.defaultdict[str, list[float]](list) for _ in range(2))
    both = ours.drawn(ours.POLICIES[space], _DRAWS, _SIDE), theirs.drawn(space, _DRAWS, _SIDE)
    for amounts, operations in zip((own, other), both, strict=True):
        for name, amount, *_ in operations:
            amounts[name].append(round(amount, 3))
    counts = np.array([[len(each[name]) for name in sorted({*own, *other})] for each in (own, other)])
    gap, p_value = np.ptp(counts, axis=0).max() / counts[0].sum(), stats.chi2_contingency(counts).pvalue
    least = min(stats.ks_2samp(own[name], other[name]).pvalue for name in own)
    return f"{100 * gap:.2f} points, p = {p_value:.2f} | p = {least:.2f}"


def _cropped(source: ip.Source, side: int) -> np.ndarray:
    framing = ip.chain(ip.resize(short_side=side, antialias=True), ip.center_crop(side))
    batch = next(ip.eval_batches(source, min(len(source), 256), transform=framing).as_numpy())
    return batch["image"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.policies", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("photos", help="a folder of them")
    parser.add_argument("--count", type=int, default=24, help="how many to compare pixels on")
    parser.add_argument("--page", type=Path, help="a Markdown page to put the tables in")
    args = parser.parse_args()
    photos = _cropped(source := ip.load(args.photos), _SIDE)
    lines = [
        "| Space | Pixels within 2 levels, on the host | Under `jit` | Widest gap in a share | Strengths |",
        "|---|--:|--:|--:|--:|",
        *(f"| {x} | {_pixels(x, photos[: args.count])} | {_draws(x)} |" for x in (*ours.POLICIES, "others")),
        "",
        f"| Images a second, with a {jax.default_backend().upper()} device | {' | '.join(places.PLACES)} |",
        "|---|--:|--:|--:|",
    ]
    for images in (_cropped(source, 32), photos):
        host, *others = places.rates(images, seconds=1)
        slower = (f"{rate:,.0f} ({rate / host:.3f}x)" for rate in others)
        lines.append(f"| {images.shape[1]} px | {host:,.0f} | {' | '.join(slower)} |")
    print(text := "\n".join(lines) + "\n")
    if args.page:
        write_block(args.page, "policies", text)


if __name__ == "__main__":
    main()
