"""Refusing a chain in which a user's function scales pixels that a later step takes to be on 0 to 255.

Tracing cannot tell what a function does to the range, so the function is run on noise.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.schema import Kind, Rows
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.links import Link, run_links
from input_pipeline.transforms.rng import KEY_WORDS

_MOST_WHEN_SCALED = 8  # no usual scaling of 0 to 255 reaches this


def noise_images(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns pixels that are spread over 0 to 255, the same at every call."""
    return np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8).astype(dtype)


def is_dark(images: np.ndarray) -> bool:
    """Returns whether every pixel is as near 0 as scaled pixels are."""
    return bool(np.abs(images).max(initial=0) < _MOST_WHEN_SCALED)


def check_scale(links: Sequence[Link], rows: Rows, roles: Mapping[str, Kind]) -> None:
    """Runs `links` on `rows`, and raises MisfitError if a step that takes 0 to 255 gets scaled pixels."""
    flow = Flow(None, roles=roles)

    def peaks_of(batch: Any, keys: Any) -> list[jax.Array]:
        run_links(links, batch, keys, flow)
        return [jnp.abs(images.astype(jnp.float32)).max() for _, images in flow.trusted]

    keys = np.arange(len(rows["image"]) * KEY_WORDS, dtype=np.uint32).reshape(-1, KEY_WORDS)
    try:
        peaks = jax.device_get(jax.jit(peaks_of)(rows, keys))
    except Exception:  # a function may need a whole batch; tracing the chain reports any other fault
        return
    for (step, _), peak in zip(flow.trusted, peaks, strict=True):
        if 0 < peak < _MOST_WHEN_SCALED:
            raise MisfitError(
                f"{step} takes pixels on 0 to 255, but your function before it gives them within {peak:.2g} "
                "of 0. Leave the scaling to normalize, which a recipe adds by itself. If the images are "
                "meant to be this dark, return them as uint8."
            )
