"""The `diffusion` task trains on cached latents in the same way as on images.

Set `config.dataset` to a folder that `python -m train.latents` has written. The run draws a new latent from
the stored distribution at each visit, and conditions on the labels or the captions. The store names its
autoencoder. The run uses that autoencoder's scale and shift, and decodes its samples with it.

Some fields work differently on latents:

- `flip=True` uses the latent of the mirror image at half of the visits, so the store must have those latents.
  It is off by default, as it is for pixels.
- `autoencoder` names the autoencoder if the store does not, or if its folder has moved. A run does not resume
  with another encoder, scale or shift. It may switch to a local folder that has another decoder.
- `unet.patch` should be 1 for small latents.
- `image_size` and `crop` are rejected, because the size was fixed when the latents were cached.

Decoding is slower than encoding, so `samples.png` has three rows instead of six, and there is no
`denoised.png`. On a CPU, consider lowering `--distance_samples` when you evaluate.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import input_pipeline as ip
from input_pipeline.support import LATENT_MEAN
from train import hosts, models

_AUTOENCODER = "autoencoder"
_ROWS_CHECKED = 256
_PIXELS_AT_ONCE = 1 << 16  # Each device decodes about this many at a time, or one image.


def latent_shape(info: ip.Info) -> tuple[int, ...]:
    """Returns one latent's (h, w, c)."""
    return info.fields[LATENT_MEAN].shape[-3:]


def has_mirrors(info: ip.Info) -> bool:
    """Returns whether each example also has the latent of its mirror image."""
    return info.fields[LATENT_MEAN].shape[:-3] == (2,)


def autoencoder_of(sources: Mapping[str, ip.Source]) -> str:
    """Returns the autoencoder that every split names, or raises a ValueError."""
    names = set()
    for split, source in sources.items():
        if _AUTOENCODER not in source.info.fields:
            raise ValueError(
                f"The {split} split does not say which autoencoder made its latents. Set config.autoencoder "
                f"to its name or folder, such as {models.DEFAULT_AUTOENCODER}."
            )
        ids = np.unique(np.linspace(0, len(source) - 1, _ROWS_CHECKED).astype(int))
        names.update(source.column(_AUTOENCODER, ids).tolist())
    if len(names) > 1:
        raise ValueError(
            f"The latents come from several autoencoders: {', '.join(sorted(names))}. Cache every split with "
            "one. If these are the same weights, set config.autoencoder to one of them."
        )
    return names.pop()


class LatentSpace:
    """The autoencoder that made a store of latents. It scales the latents and decodes them.

    Args:
        autoencoder: A name on the Hugging Face hub, or a folder.
        info: What the store holds.

    Raises:
        ValueError: If the autoencoder cannot be loaded, or its latents have other channels than the store's.

    Attributes:
        image_shape: The (H, W, C) of a decoded latent.
    """

    def __init__(self, autoencoder: str, info: ip.Info) -> None:
        try:
            self._model = model = models.load_autoencoder(autoencoder)
        except ValueError as error:
            raise ValueError(
                f"{error} If the latents' autoencoder has moved, set config.autoencoder."
            ) from None
        shape = latent_shape(info)
        if len(shape) != 3 or shape[-1] != model.latent_channels:
            raise ValueError(
                f"The latents of {info.name} have the shape {shape}, but those of {autoencoder} are (h, w, "
                f"{model.latent_channels}). Put their channels last, or correct config.autoencoder."
            )
        self.image_shape = shape[0] * model.factor, shape[1] * model.factor, model.channels

    def sampling(self, *, flip: bool) -> ip.sample_latents:
        """Returns the step that draws latents on the scale that `decode` takes."""
        return ip.sample_latents(self._model.scale, self._model.shift, flip)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what training depends on: the scale and the encoder. The decoder may be replaced."""
        hasher = hashlib.sha256(repr((self._model.scale, self._model.shift)).encode())
        for array in jax.tree.leaves((self._model.encoder, self._model.quant_conv)):
            hasher.update(np.asarray(array).tobytes())
        return hasher.hexdigest()[:16]

    @functools.cached_property
    def _on_devices(self) -> Any:
        with jax.core.eval_context():  # The first call may be a traced one.
            return jax.device_put(jax.device_get(self._model), hosts.replicated())

    def decode(self, latents: Any) -> jax.Array:
        """Returns the images of scaled latents, on -1 to 1. Every process must call it."""
        per_device = max(1, _PIXELS_AT_ONCE // (self.image_shape[0] * self.image_shape[1]))
        devices = hosts.by_rows().mesh.size
        size = devices * min(per_device, -(-len(latents) // devices))
        parts = [_decode(self._on_devices, latents, start, size) for start in range(0, len(latents), size)]
        return jnp.concatenate(parts)[: len(latents)]


@functools.partial(jax.jit, static_argnames="size")
def _decode(model: Any, latents: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """Decodes `size` rows from `start` on. The last row stands in for any that lie beyond the end."""
    rows = hosts.split(latents.take(start + jnp.arange(size), axis=0, mode="clip"))
    return hosts.whole(model.decode(rows / model.scale + model.shift).clip(-1, 1))
