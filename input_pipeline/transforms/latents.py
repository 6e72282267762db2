"""Turns the cached moments of an autoencoder's latents into samples."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from input_pipeline.io.resources import Buffers
from input_pipeline.native.binding import Argument, Job, find_bytes
from input_pipeline.schema import LATENT_MEAN, LATENT_STD, Picked, looks_channels_first, looks_spatial
from input_pipeline.transforms.base import Batch, BatchStep
from input_pipeline.transforms.rng import Rng
from input_pipeline.transforms.state import ChainError, ChainState

_KERNEL_FORMATS = tuple(map(np.dtype, (np.float32, np.float16, jnp.bfloat16)))  # See native/latents.c.


class sample_latents(BatchStep):
    """Replaces "latent_mean" and "latent_std" with "image": a latent that is drawn afresh at each visit.

    Each of the two fields has the shape (2, h, w, c), for an image and its mirror image. Without the mirror,
    the shape is (1, h, w, c) or (h, w, c). `python -m train.latents` writes such a store. "image" is float32
    of shape (B, h, w, c), and holds `(mean + std * noise - shift) * scale`.

    Args:
        scale: The autoencoder's scaling factor. The default is Stable Diffusion's.
        shift: The autoencoder's shift.
        flip: Whether half of the visits take the mirror image's latent, where the source has it.
    """

    scale: float = 0.18215
    shift: float = 0.0
    flip: bool = True
    # The host's kernel is far faster than XLA on a CPU, and leaves a quarter of the values to transfer.
    takes_numpy = prefers_host = True
    picked_fields = (LATENT_MEAN, LATENT_STD)

    def check(self) -> None:
        are_finite = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in (self.scale, self.shift))
        if not (are_finite and self.scale > 0):
            raise ValueError(
                f"scale must be one number above 0, and shift one number; not {self.scale!r} and "
                f"{self.shift!r}. To scale each channel by itself, add a map_examples after this step."
            )

    def check_input(self, batch: Batch, state: ChainState) -> None:
        mean, std = self.require_field(batch, LATENT_MEAN), self.require_field(batch, LATENT_STD)
        shape = mean.shape[1:]
        has_shape = std.shape == mean.shape and (len(shape) == 3 or (len(shape) == 4 and shape[0] in (1, 2)))
        if not (has_shape and all(jnp.issubdtype(each.dtype, jnp.floating) for each in (mean, std))):
            raise ChainError(
                f"{self.kind} takes floats of one shape: (2, h, w, c) for an image and its mirror, or "
                f"(h, w, c). But {LATENT_MEAN!r} is {mean.dtype} {shape}, and {LATENT_STD!r} is {std.dtype} "
                f"{std.shape[1:]}. Convert them where the source is made."
            )
        if looks_channels_first(shape[-3:]) and shape[-1] == shape[-2]:
            raise ChainError(
                f"Latents of shape {shape[-3:]} seem to have their channels first. Move them last where the "
                "source is made, as with np.moveaxis(x, -3, -1)."
            )
        if "image" in batch:
            raise ChainError(
                f"{self.kind} makes the field 'image', but the batch has one already. Give that another "
                "name, or leave it out of the source."
            )
        if self._picks_mirrors(shape):
            self._refuse_unmirrored_fields(batch, state)

    def check_source(self, read_first: Callable[[], Mapping[str, Any]]) -> None:
        # One example is enough to tell, because nearly all of an autoencoder's log variances are negative.
        least = float(np.min(read_first().get(LATENT_STD, 0)))
        if least < 0:
            raise ChainError(
                f"{self.kind} takes standard deviations, but the first example's {LATENT_STD!r} has "
                f"{least:.3g}. If the field holds log variances, store exp(log_variance / 2) instead."
            )

    def _picks_mirrors(self, shape: tuple[int, ...]) -> bool:
        return self.flip and shape[:-3] == (2,)

    def _refuse_unmirrored_fields(self, batch: Batch, state: ChainState) -> None:
        for name, values in batch.items():
            kind = state.kinds.get(name)
            # The size of the images is unknown here, so only a field's role or name can tell.
            if kind.follows_image if kind else looks_spatial(name, values.shape[1:], (None, None)):
                state.refuse_in_loader(
                    f"{self.kind} would take the mirror image's latent but not mirror {name!r}, which seems "
                    f"to describe places in the image. Pass flip=False. If it does not, make the source with "
                    f"roles={{{name!r}: 'tensor'}}."
                )

    def apply(self, batch: Batch, rng: Rng) -> Batch:
        sample = self._sample_by_kernel if rng.xp is np else self._sample
        others = {name: values for name, values in batch.items() if name not in (LATENT_MEAN, LATENT_STD)}
        return {**others, "image": sample(batch[LATENT_MEAN], batch[LATENT_STD], rng)}

    def _draw_sides(self, shape: tuple[int, ...], rng: Rng) -> Any:
        return rng.integers("flip", 2 if self._picks_mirrors(shape) else 1)

    def _sample(self, mean: Any, std: Any, rng: Rng) -> Any:
        shape, sides = mean.shape[-3:], self._draw_sides(mean.shape[1:], rng)
        pick = jax.vmap(lambda row, side: row.reshape(-1, *shape)[side].astype(jnp.float32))
        sample = pick(mean, sides) + pick(std, sides) * rng.normal("noise", shape)
        return (sample - np.float32(self.shift)) * np.float32(self.scale)

    def _sample_by_kernel(self, mean: Any, std: Any, rng: Rng) -> Any:
        means, stds = _rows_for_kernel(mean), _rows_for_kernel(std)
        moments: list[Argument] = []
        for rows in (means, stds):
            moments += find_bytes(rows), _KERNEL_FORMATS.index(rows[0].dtype)
        draws = self._draw_sides(means[0].shape, rng), rng.seeds("noise")
        out = self._buffers.take((len(means), *means[0].shape[-3:]), np.float32)
        scaling = np.array([self.shift, self.scale], np.float32)
        Job("sample_latents", *moments, *draws, scaling, out, owners=(means, stds)).run()
        return out

    @functools.cached_property
    def _buffers(self) -> Buffers:
        return Buffers()

    def update_state(self, before: Batch, after: Batch, state: ChainState) -> None:
        state.pixel_range = state.full_range = None
        state.scaled_by, state.is_latent = repr(self), True


def _rows_for_kernel(values: Any) -> np.ndarray:
    """Returns an array of objects, each of which is one row, in a dtype that the kernel reads."""
    rows = [values.array[n] for n in values.rows.tolist()] if isinstance(values, Picked) else list(values)
    if rows[0].dtype not in _KERNEL_FORMATS or not rows[0].flags.c_contiguous:
        dtype = rows[0].dtype if rows[0].dtype in _KERNEL_FORMATS else np.float32
        rows = [np.ascontiguousarray(row, dtype) for row in rows]
    return np.fromiter(rows, object, len(rows))
