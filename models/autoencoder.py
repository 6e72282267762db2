"""Defines Stable Diffusion's VAE (Rombach et al. 2022), and loads the weights that `diffusers` saves."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .pretrained import flax_layouts, read_tensors, set_variables
from .vit_weights import read_json

DEFAULT_AUTOENCODER = "stabilityai/sd-vae-ft-mse"

_WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
_EPSILON = 1e-6
_LOG_VARIANCE_RANGE = (-30.0, 20.0)
_DEFAULT_SCALE = 0.18215
# Each setting of config.json that is implemented, and the argument of `Autoencoder` that takes it.
_ARGUMENTS = {
    "block_out_channels": "widths",
    "layers_per_block": "depth",
    "in_channels": "channels",
    "latent_channels": "latent_channels",
    "norm_num_groups": "groups",
    "mid_block_add_attention": "attention",
    "use_quant_conv": "quant_conv",
    "use_post_quant_conv": "post_quant_conv",
    "scaling_factor": "scale",
    "shift_factor": "shift",
}
_IGNORED_SETTINGS = ("sample_size", "force_upcast")
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Autoencoder(nnx.Module):
    """The VAE of Stable Diffusion (Rombach et al. 2022), which maps images to small latents and back.

    Use `load_autoencoder` to get one with pretrained weights.

    `encode` and `decode` are already compiled. Inside your own `jax.jit`, pass the model as an argument. If
    the function closes over it instead, its weights become constants of the compiled program.

    Convolutions and matrix products use full float32 precision, even on accelerators. To trade accuracy for
    speed there, set `JAX_DEFAULT_MATMUL_PRECISION` to `bfloat16` or `tensorfloat32`.

    Args:
        widths: The channels at each resolution. Each resolution has half the height and width of the one
            before.
        depth: The number of residual blocks at each resolution of the encoder. The decoder has one more.
        channels: The number of channels in an image.
        latent_channels: The number of channels in a latent.
        groups: The number of groups in each group normalization.
        attention: Whether there is an attention layer at the lowest resolution.
        quant_conv: Whether the encoder ends with a 1 x 1 convolution.
        post_quant_conv: Whether the decoder starts with a 1 x 1 convolution.
        scale: The value of the attribute `scale`.
        shift: The value of the attribute `shift`.
        rngs: The random keys for the initial weights.

    Attributes:
        scale: The factor that scales latents for a diffusion model, which takes `(latent - shift) * scale`.
            `encode` and `decode` do not apply it.
        shift: The offset in that formula. `encode` and `decode` do not apply it.
        factor: The ratio of an image's height and width to those of its latent. It is 8 for Stable Diffusion.
        channels: The number of channels in an image.
        latent_channels: The number of channels in a latent.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int] = (64,),
        depth: int = 1,
        channels: int = 3,
        latent_channels: int = 4,
        groups: int = 32,
        attention: bool = True,
        quant_conv: bool = True,
        post_quant_conv: bool = True,
        scale: float = _DEFAULT_SCALE,
        shift: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.scale, self.shift, self.factor = float(scale), float(shift), 2 ** (len(widths) - 1)
        self.channels, self.latent_channels = channels, latent_channels
        moments = 2 * latent_channels
        coder = functools.partial(_Coder, groups=groups, attention=attention, rngs=rngs)
        self.encoder = coder(channels, widths, moments, depth, enlarges=False)
        self.quant_conv = _Conv(moments, moments, 1, rngs) if quant_conv else None
        self.post_quant_conv = _Conv(latent_channels, latent_channels, 1, rngs) if post_quant_conv else None
        self.decoder = coder(latent_channels, widths[::-1], channels, depth + 1, enlarges=True)

    @jax.jit
    def encode(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the mean and the standard deviation of each image's latent, unscaled and in float32.

        Args:
            images: Floats from -1 to 1, of shape `(B, H, W, C)`. `H` and `W` must be multiples of `factor`.

        Raises:
            ValueError: If the images have another shape, or are integers.
        """
        _check_input("encode", "images on -1 to 1", images, self.channels)
        if images.shape[1] % self.factor or images.shape[2] % self.factor:
            raise ValueError(
                f"The autoencoder takes sides that are multiples of {self.factor}, not {images.shape[1]} x "
                f"{images.shape[2]}. Crop or resize the images."
            )
        moments = self.encoder(images.astype(jnp.float32))
        mean, log_variance = jnp.split(self.quant_conv(moments) if self.quant_conv else moments, 2, axis=-1)
        return mean, jnp.exp(0.5 * log_variance.clip(*_LOG_VARIANCE_RANGE))

    @jax.jit
    def decode(self, latents: jax.Array) -> jax.Array:
        """Returns the images of some latents, as float32 from about -1 to 1. They are not clipped.

        Args:
            latents: Unscaled latents of shape `(B, h, w, c)`. For a loader's batch or a diffusion model's
                samples, pass `latents / model.scale + model.shift`.

        Raises:
            ValueError: If the latents have another shape, or are integers.
        """
        _check_input("decode", "latents", latents, self.latent_channels)
        x = latents.astype(jnp.float32)
        return self.decoder(self.post_quant_conv(x) if self.post_quant_conv else x)


def load_autoencoder(name: str | Path = DEFAULT_AUTOENCODER) -> Autoencoder:
    """Loads a pretrained `AutoencoderKL` of `diffusers` as an `Autoencoder`. PyTorch is not needed.

    The model's `config.json` may set the widths, the depth, the channels, the normalization groups, and
    whether there are attention and 1 x 1 convolutions around the latent. Any other block type, activation or
    setting is rejected. `scale` and `shift` are its `scaling_factor` and `shift_factor`, or 0.18215 and 0 if
    it has none.

    Args:
        name: A repository on the Hugging Face hub, which is downloaded once, or a folder with `config.json`
            and `diffusion_pytorch_model.safetensors`. To use the autoencoder of a whole pipeline, download
            the pipeline and give its `vae` folder. The default, `DEFAULT_AUTOENCODER`, is
            `stabilityai/sd-vae-ft-mse`.

    Raises:
        ValueError: If the files cannot be found or read, or describe a model that is not implemented.
    """
    path = Path(name).expanduser()
    if path.is_file() or (path.is_absolute() and not path.exists()):
        raise ValueError(
            f"{name} is not a folder. Give the folder that has an autoencoder's config.json and "
            f"{_WEIGHTS_FILE}, or a name such as {DEFAULT_AUTOENCODER}."
        )
    arguments = _arguments(name)
    model = nnx.eval_shape(lambda: Autoencoder(**arguments, rngs=nnx.Rngs(0)))
    arrays = flax_layouts(read_tensors(name, _WEIGHTS_FILE))
    arrays = {_current_name(key): array for key, array in arrays.items()}
    set_variables(model, dict(_named_variables(model)), arrays, name, "Use the publisher's config.json.")
    return jax.tree.map(jnp.asarray, model)


def _named_variables(model: Autoencoder) -> Iterator[tuple[str, Any]]:
    """Yields each of the model's variables with the name that `diffusers` gives it."""
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param):
            yield ".".join(map(str, [*path[:-1], "bias" if path[-1] == "bias" else "weight"])), variable


def _current_name(key: str) -> str:
    """Returns the name that a tensor has since diffusers renamed the attention's layers."""
    return re.sub(rf"(?<=\.)({'|'.join(_OLD_NAMES)})(?=\.)", lambda match: _OLD_NAMES[match[0]], key)


def _arguments(name: str | Path) -> dict[str, Any]:
    """Returns the arguments of `Autoencoder` that config.json gives, and rejects any other setting."""
    config = {key: value for key, value in read_json(name, "config.json").items() if value is not None}
    arguments = {argument: config.pop(key) for key, argument in _ARGUMENTS.items() if key in config}
    stages = len(arguments.get("widths", [None]))
    implemented = {
        "_class_name": "AutoencoderKL",
        "act_fn": "silu",
        "out_channels": arguments.get("channels", 3),
        "down_block_types": ["DownEncoderBlock2D"] * stages,
        "up_block_types": ["UpDecoderBlock2D"] * stages,
    }
    for key, value in {"_class_name": None, **config}.items():
        is_ignored = key in _IGNORED_SETTINGS or (key.startswith("_") and key not in implemented)
        if not is_ignored and (key not in implemented or value != implemented[key]):
            raise ValueError(
                f"The config.json of {name} has {key}={value!r:.80}, which is not implemented. Choose a "
                f"plain AutoencoderKL, such as {DEFAULT_AUTOENCODER}. A whole pipeline has its own in vae/."
            )
    return arguments


def _check_input(method: str, what: str, x: jax.Array, channels: int) -> None:
    if x.ndim != 4 or x.shape[3] != channels or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(
            f"{method} takes {what}, as floats of shape (B, H, W, {channels}), not {x.dtype} of shape "
            f"{x.shape}. Convert them first."
        )


def _precision() -> str:
    """Returns the precision of products. An accelerator's default would round their inputs to 16 bits."""
    return jax.config.values["jax_default_matmul_precision"] or "highest"


# The layers' attributes have the names that the weights' file gives them.


class _Conv(nnx.Module):
    """A convolution that keeps the size, or with a stride of 2 halves it."""

    def __init__(self, inputs: int, outputs: int, size: int, rngs: nnx.Rngs, stride: int = 1) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (size, size, inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        # With a stride of 2 and even sides, "SAME" pads only the bottom and the right, as the original does.
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        convolve = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=layout)
        return convolve(x, self.kernel[...], strides, "SAME", precision=_precision()) + self.bias[...]


class _Norm(nnx.Module):
    """Group normalization. It sums over the pixels before the channels, which is far faster on a CPU."""

    def __init__(self, width: int, groups: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.groups = groups

    def __call__(self, x: jax.Array) -> jax.Array:
        def group_mean(values: jax.Array) -> jax.Array:
            of_groups = values.mean(axis=(1, 2)).reshape(len(x), self.groups, -1).mean(axis=-1)
            return of_groups.repeat(x.shape[-1] // self.groups, axis=-1)[:, None, None]

        centred = x - group_mean(x)
        return centred * (jax.lax.rsqrt(group_mean(centred**2) + _EPSILON) * self.scale[...]) + self.bias[...]


class _Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.conv1 = _Norm(inputs, groups), _Conv(inputs, outputs, 3, rngs)
        self.norm2, self.conv2 = _Norm(outputs, groups), _Conv(outputs, outputs, 3, rngs)
        self.conv_shortcut = _Conv(inputs, outputs, 1, rngs) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.conv2(nnx.silu(self.norm2(self.conv1(nnx.silu(self.norm1(x))))))
        return change + (self.conv_shortcut(x) if self.conv_shortcut else x)


class _Attention(nnx.Module):
    """Residual attention among all the pixels, with one head."""

    def __init__(self, width: int, groups: int, rngs: nnx.Rngs) -> None:
        self.group_norm = _Norm(width, groups)
        self.to_q, self.to_k, self.to_v = (nnx.Linear(width, width, rngs=rngs) for _ in range(3))
        self.to_out = nnx.List([nnx.Linear(width, width, rngs=rngs)])

    def __call__(self, x: jax.Array) -> jax.Array:
        pixels = self.group_norm(x).reshape(len(x), -1, x.shape[-1])
        with jax.default_matmul_precision(_precision()):
            scores = self.to_q(pixels) @ self.to_k(pixels).mT * x.shape[-1] ** -0.5
            return x + self.to_out[0](nnx.softmax(scores) @ self.to_v(pixels)).reshape(x.shape)


class _Middle(nnx.Module):
    def __init__(self, width: int, groups: int, attention: bool, rngs: nnx.Rngs) -> None:
        self.resnets = nnx.List([_Residual(width, width, groups, rngs) for _ in range(2)])
        self.attentions = nnx.List([_Attention(width, groups, rngs)] if attention else [])

    def __call__(self, x: jax.Array) -> jax.Array:
        return _through([self.resnets[0], *self.attentions, self.resnets[1]], x)


class _Resampler(nnx.Module):
    """Halves the sides, or doubles them."""

    def __init__(self, width: int, rngs: nnx.Rngs, *, enlarges: bool) -> None:
        self.conv, self.enlarges = _Conv(width, width, 3, rngs, stride=1 if enlarges else 2), enlarges

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2) if self.enlarges else x)


class _Stage(nnx.Module):
    """The residual blocks of one resolution, and the change to the next."""

    def __init__(
        self, widths: Sequence[int], number: int, depth: int, groups: int, rngs: nnx.Rngs, *, enlarges: bool
    ) -> None:
        width = widths[number]
        inputs = [widths[max(number - 1, 0)], *[width] * (depth - 1)]
        self.resnets = nnx.List([_Residual(each, width, groups, rngs) for each in inputs])
        resamplers = [_Resampler(width, rngs, enlarges=enlarges)] if number < len(widths) - 1 else []
        self.upsamplers = nnx.List(resamplers if enlarges else [])
        self.downsamplers = nnx.List([] if enlarges else resamplers)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _through([*self.resnets, *self.upsamplers, *self.downsamplers], x)


class _Coder(nnx.Module):
    """The encoder, or with `enlarges` the decoder. Each has its middle block at the lowest resolution."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        outputs: int,
        depth: int,
        *,
        groups: int,
        attention: bool,
        rngs: nnx.Rngs,
        enlarges: bool,
    ) -> None:
        self.conv_in = _Conv(inputs, widths[0], 3, rngs)
        stages = [_Stage(widths, n, depth, groups, rngs, enlarges=enlarges) for n in range(len(widths))]
        self.down_blocks = nnx.List([] if enlarges else stages)
        self.mid_block = _Middle(widths[0 if enlarges else -1], groups, attention, rngs)
        self.up_blocks = nnx.List(stages if enlarges else [])
        self.conv_norm_out, self.conv_out = _Norm(widths[-1], groups), _Conv(widths[-1], outputs, 3, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        layers = [self.conv_in, *self.down_blocks, self.mid_block, *self.up_blocks, self.conv_norm_out]
        return self.conv_out(nnx.silu(_through(layers, x)))


def _through(layers: Sequence[Any], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = layer(x)
    return x
