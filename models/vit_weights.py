"""Finds pretrained files on a disk or the Hugging Face hub, and converts a `transformers` ViT or DINOv2."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .vit import ClassTokenViT

WEIGHTS_FILE = "model.safetensors"
_FAMILIES = ("vit", "dinov2")
# Each layer of a block, under ViT's name and under DINOv2's.
_LAYERS = {
    "attention_norm": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query",) * 2,
    "key": ("attention.attention.key",) * 2,
    "value": ("attention.attention.value",) * 2,
    "out": ("attention.output.dense",) * 2,
    "mlp_norm": ("layernorm_after", "norm2"),
    "expand": ("intermediate.dense", "mlp.fc1"),
    "shrink": ("output.dense", "mlp.fc2"),
}
_CUBIC = -0.75  # The parameter of PyTorch's bicubic kernel. JAX and Pillow use -0.5.


def local_file(weights: str | Path, name: str = WEIGHTS_FILE) -> Path:
    """Returns one of a pretrained model's files, and downloads it if necessary.

    Args:
        weights: A Hugging Face repository, a folder, or a safetensors file with the other files beside it.
        name: The file's name in a repository.

    Raises:
        ValueError: If the file does not exist or cannot be downloaded.
    """
    path = Path(weights).expanduser()
    if path.exists():
        if path.is_dir():
            file = path / name
        elif name == WEIGHTS_FILE:
            file = path
        else:
            file = path.with_name(name)
        if not file.is_file():
            raise ValueError(f"There is no file {file}. Fetch it from where the weights came from.")
        return file
    if path.suffix == ".safetensors" or path.is_absolute():
        raise ValueError(
            f"There is no file {path}. Give a safetensors file, a name such as timm/resnet18.a1_in1k, or "
            "in a config an earlier run."
        )
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"Downloading {weights} needs huggingface_hub, which cannot be imported ({error}). "
            f"Run: pip install huggingface-hub. Or give the path of its {WEIGHTS_FILE}."
        ) from error
    cached = huggingface_hub.try_to_load_from_cache(str(weights), name)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(str(weights), name))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise ValueError(
            f"Could not get {weights} from the Hugging Face hub ({type(error).__name__}). Check the name "
            f"or path, or fetch https://huggingface.co/{weights}'s {name} and give the folder that has it."
        ) from error


def vit_settings(weights: str | Path) -> dict[str, Any]:
    """Returns the model arguments and the pixel normalization that a pretrained ViT's weights expect.

    Args:
        weights: A repository on the Hugging Face hub such as `facebook/dinov2-small`, or a folder with its
            `config.json` and `preprocessor_config.json`.

    Returns:
        A dict with the `"arguments"` for `ClassTokenViT`, and the `"mean"` and `"std"` for `ip.normalize`.

    Raises:
        ValueError: If the files cannot be read, or are not those of a ViT or DINOv2 with a GELU MLP.
    """
    config = read_json(weights, "config.json")
    is_plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    family = config.get("model_type")
    if family not in _FAMILIES or not is_plain:
        raise ValueError(
            f"{weights} is not a ViT or DINOv2 with a GELU MLP, as transformers saves them: its model_type "
            f"is {family!r}. Choose one such as facebook/dinov2-small or google/vit-base-patch16-224."
        )
    preprocessing = read_json(weights, "preprocessor_config.json")
    try:
        arguments = {
            "patch": config["patch_size"],
            "width": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "mlp_width": config.get("intermediate_size") or int(config["mlp_ratio"] * config["hidden_size"]),
            "layer_scale": family == "dinov2",
            "epsilon": config["layer_norm_eps"],
        }
        return {
            "arguments": arguments,
            "mean": preprocessing["image_mean"],
            "std": preprocessing["image_std"],
        }
    except KeyError as error:
        raise ValueError(f"The JSON files of {weights} do not give {error}. Use the publisher's.") from None


def read_json(weights: str | Path, name: str) -> dict[str, Any]:
    """Parses one of a pretrained model's JSON files. The arguments are those of `local_file`."""
    path = local_file(weights, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}. Replace it.") from None


def vit_arrays(
    model: ClassTokenViT, tensors: Mapping[str, np.ndarray], antialias: bool
) -> dict[str, np.ndarray]:
    """Returns the tensors in Flax's layouts, with the positions resized to the model's grid."""
    arrays = {}
    for name, x in tensors.items():
        if name.endswith("position_embeddings"):
            x = np.concatenate([x[0, :1], _resize_positions(x[0, 1:], model.grid, antialias)])
        elif x.ndim == 4:
            x = x.transpose(2, 3, 1, 0).reshape(-1, len(x))
        else:
            x = x.ravel() if name.endswith("cls_token") else x.T
        arrays[name.removeprefix("vit.").removeprefix("dinov2.")] = x
    return arrays


def _resize_positions(positions: np.ndarray, grid: tuple[int, int], antialias: bool) -> np.ndarray:
    side = math.isqrt(len(positions))
    make_matrix = _antialiased_matrix if antialias else _bicubic_matrix
    down, across = (make_matrix(side, count) for count in grid)
    resized = np.einsum("ij,kl,jlc->ikc", down, across, positions.reshape(side, side, -1), optimize=True)
    return resized.reshape(-1, positions.shape[-1])


def _antialiased_matrix(before: int, after: int) -> np.ndarray:
    return np.asarray(jax.image.resize(np.eye(before, dtype=np.float32), (after, before), "bicubic"))


def _bicubic_matrix(before: int, after: int) -> np.ndarray:
    """Returns the (after, before) matrix that interpolates, without averaging, and repeats the edges."""
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(centres - taps)
    weights = np.where(x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x**2 + 1, _CUBIC * (x - 1) * (x - 2) ** 2)
    return np.einsum("it,itj->ij", weights, np.eye(before)[taps.clip(0, before - 1)])


def vit_variables(model: ClassTokenViT, head: bool) -> Iterator[tuple[str, Any]]:
    """Yields each of the model's variables with the name that `transformers` gives it."""
    yield "embeddings.cls_token", model.class_token
    yield "embeddings.position_embeddings", model.positions
    layers: dict[str, Any] = {"embeddings.patch_embeddings.projection": model.embed, "layernorm": model.norm}
    if head:
        layers["classifier"] = model.head
    for number, block in enumerate(model.blocks):
        prefix = f"encoder.layer.{number}"
        is_dino = block.mlp_scale is not None
        for attribute, (vit_name, dino_name) in _LAYERS.items():
            layers[f"{prefix}.{dino_name if is_dino else vit_name}"] = getattr(block, attribute)
        if is_dino:
            yield f"{prefix}.layer_scale1.lambda1", block.attention_scale
            yield f"{prefix}.layer_scale2.lambda1", block.mlp_scale
    for name, layer in layers.items():
        yield f"{name}.weight", layer.kernel if hasattr(layer, "kernel") else layer.scale
        yield f"{name}.bias", layer.bias
