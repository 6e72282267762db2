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
    """Draws a new sample from an autoencoder's cached latent distribution at each visit.

    The step replaces the fields `"latent_mean"` and `"latent_std"` with `"image"`, which is float32 of shape
    `(B, h, w, c)` and holds `(mean + std * noise - shift) * scale`. At the start of a chain it runs on the
    host, so `loader.raw` gives samples too. `Loader.on_device` samples in JAX instead. Its noise differs only
    by rounding: by about 1e-7 of a standard deviation, and by up to 3e-5 in the far tails.

    **The source.** `python -m train.latents` writes a suitable store, but any source with the two fields
    works. They may have any float dtype. Their shape is `(2, h, w, c)` for an image and its mirror image, or
    `(1, h, w, c)` or `(h, w, c)` without the mirror image. To import a cache that does not fit in memory,
    wrap its files in `as_source` and save that. If a cache holds samples instead of distributions, store
    zeros as `"latent_std"`. If it is already scaled, pass `scale=1`.

    **Mistakes that a loader rejects.**

    - A step for pixels after this one, including `normalize`. A flipped, cropped, resized or recoloured
      latent is not the latent of the changed image. Noise, `one_hot`, `mixup`, `cutmix` and your own
      functions may follow.
    - A negative `"latent_std"` in the first example, which suggests that the field holds log variances.
    - A shape such as `(4, 32, 32)`, which has its channels first, as in PyTorch.
    - Fields such as boxes or masks, which would not be flipped with the latent. Pass `flip=False`, or give
      them the role `"tensor"`.

    **Mistakes that it cannot detect.** A cache may already be scaled, or may have been encoded from pixels in
    the range 0 to 1. To check, decode a few examples with
    `vae.decode(batch["image"] / vae.scale + vae.shift)` and look at them. A random crop or flip that was
    applied before encoding is the same in every epoch.

    Args:
        scale: The autoencoder's scaling factor. The default is Stable Diffusion's.
        shift: The autoencoder's shift. The default is Stable Diffusion's.
        flip: Whether to use the mirror image's latent with probability 0.5, if the source has it. Pass False
            for evaluation.

    Example:
        # These moments have their channels first, with the log variance after the mean.
        moments = np.random.default_rng(0).normal(size=(64, 8, 32, 32)).astype(np.float32)
        mean, log_variance = np.split(moments.transpose(0, 2, 3, 1), 2, axis=-1)
        source = ip.from_arrays({"latent_mean": mean, "latent_std": np.exp(log_variance / 2)})
        batch = ip.Loader(source, 16, transform=ip.sample_latents())[0]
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
