"""Writes a tiny autoencoder with random weights, in the layout that `diffusers` saves."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

_NEW_NAMES, _OLD_NAMES = ("to_q", "to_k", "to_v", "to_out.0"), ("query", "key", "value", "proj_attn")


def write_autoencoder(
    folder: Path, *, widths: tuple[int, ...] = (4, 8), old_names: bool = False, seed: int = 0, **settings: Any
) -> Path:
    """Writes config.json and the weights, and returns the folder.

    By default it halves the sides, and its latents have 4 channels. `settings` are added to config.json.
    """
    config = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": list(widths),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": 1,
        "latent_channels": 4,
        "norm_num_groups": 2,
        **settings,
    }
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in _layers(config, _OLD_NAMES if old_names else _NEW_NAMES).items():
        noise = rng.normal(size=shape)
        weight = 1 + 0.1 * noise if len(shape) == 1 else noise / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.weight"] = weight.astype(np.float32)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    return folder


def _layers(config: dict[str, Any], attention_names: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the name of each layer, and the shape of its weight in PyTorch."""
    widths, depth, latent = (config[k] for k in ("block_out_channels", "layers_per_block", "latent_channels"))
    layers: dict[str, tuple[int, ...]] = {}
    if config.get("use_quant_conv", True):
        layers["quant_conv"] = (2 * latent, 2 * latent, 1, 1)
    if config.get("use_post_quant_conv", True):
        layers["post_quant_conv"] = (latent, latent, 1, 1)

    def add_residual(name: str, before: int, after: int) -> None:
        layers.update({f"{name}.norm1": (before,), f"{name}.conv1": (after, before, 3, 3)})
        layers.update({f"{name}.norm2": (after,), f"{name}.conv2": (after, after, 3, 3)})
        if before != after:
            layers[f"{name}.conv_shortcut"] = (after, before, 1, 1)

    halves = [
        ("encoder", "down", 3, widths, 2 * latent, depth),
        ("decoder", "up", latent, widths[::-1], 3, depth + 1),
    ]
    for half, way, inputs, stages, outputs, blocks in halves:
        width, middle = stages[0], widths[-1]
        layers[f"{half}.conv_in"] = (width, inputs, 3, 3)
        for stage, after in enumerate(stages):
            for block in range(blocks):
                add_residual(f"{half}.{way}_blocks.{stage}.resnets.{block}", width, after)
                width = after
            if stage < len(stages) - 1:
                layers[f"{half}.{way}_blocks.{stage}.{way}samplers.0.conv"] = (width, width, 3, 3)
        for block in range(2):
            add_residual(f"{half}.mid_block.resnets.{block}", middle, middle)
        if config.get("mid_block_add_attention", True):
            layers[f"{half}.mid_block.attentions.0.group_norm"] = (middle,)
            layers |= {f"{half}.mid_block.attentions.0.{name}": (middle, middle) for name in attention_names}
        layers |= {f"{half}.conv_norm_out": (width,), f"{half}.conv_out": (outputs, width, 3, 3)}
    return layers
