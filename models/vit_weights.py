"""How the `transformers` package keeps a ViT or a DINOv2, and what that is in ours."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .vit import ClassTokenViT

# A pretrained model's files, from a disk or from the Hugging Face hub.


WEIGHTS = "model.safetensors"


def local_file(weights: str | Path, name: str = WEIGHTS) -> Path:
    """`weights` is a repository, a folder, or a safetensors file with any other file beside it."""
    path = Path(weights).expanduser()
    if path.exists():
        file = path / name if path.is_dir() else path if name == WEIGHTS else path.with_name(name)
        if not file.is_file():
            raise ValueError(f"There is no file {file}. Fetch it from where the weights came from.")
        return file
    if path.suffix == ".safetensors" or path.is_absolute():
        raise ValueError(
            f"There is no file {path}. Give a safetensors file, or a name such as timm/resnet18.a1_in1k."
        )
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"Downloading {weights} needs huggingface_hub, which cannot be imported ({error}). "
            f"Run: pip install huggingface-hub. Or give the path of its {WEIGHTS}."
        ) from error
    cached = huggingface_hub.try_to_load_from_cache(str(weights), name)
    try:
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(str(weights), name)
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise ValueError(
            f"Could not get {weights} from the Hugging Face hub ({type(error).__name__}). Check the name, "
            f"or fetch https://huggingface.co/{weights}'s {name} and give the folder that has it."
        ) from error


# How the `transformers` package keeps a ViT or a DINOv2, and what that is in ours.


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
_CUBIC = -0.75  # PyTorch's bicubic kernel, where JAX's and Pillow's have -0.5


def vit_settings(weights: str | Path) -> dict[str, Any]:
    """What some weights expect: `ClassTokenViT`'s "arguments", and `normalize`'s "mean" and "std".

    Args:
        weights: A Hugging Face repository such as "facebook/dinov2-small", or a folder with its files.
    """
    config = _read(weights, "config.json")
    is_plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    if (family := config.get("model_type")) not in _FAMILIES or not is_plain:
        raise ValueError(
            f"{weights} is no ViT or DINOv2 with a GELU MLP, as transformers saves them: its model_type is "
            f"{family!r}. Choose one such as facebook/dinov2-small or google/vit-base-patch16-224."
        )
    pixels = _read(weights, "preprocessor_config.json")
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
        return {"arguments": arguments, "mean": pixels["image_mean"], "std": pixels["image_std"]}
    except KeyError as error:
        raise ValueError(f"The JSON files of {weights} do not give {error}. Use the publisher's.") from None


def _read(weights: str | Path, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads((path := local_file(weights, name)).read_bytes()))
    except (json.JSONDecodeError, UnicodeError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}. Replace it.") from None


def arrays_for(
    model: ClassTokenViT, tensors: Mapping[str, np.ndarray], antialias: bool
) -> dict[str, np.ndarray]:
    """In our layouts, with the positions resized to the model's grid."""
    arrays = {}
    for name, x in tensors.items():
        if name.endswith("position_embeddings"):
            x = np.concatenate([x[0, :1], _resized(x[0, 1:], model.grid, antialias)])
        elif x.ndim == 4:
            x = x.transpose(2, 3, 1, 0).reshape(-1, len(x))
        else:
            x = x.ravel() if name.endswith("cls_token") else x.T
        arrays[name.removeprefix("vit.").removeprefix("dinov2.")] = x
    return arrays


def _resized(positions: np.ndarray, grid: tuple[int, int], antialias: bool) -> np.ndarray:
    side = math.isqrt(len(positions))
    down, across = ((_averaging if antialias else _bicubic)(side, count) for count in grid)
    resized = np.einsum("ij,kl,jlc->ikc", down, across, positions.reshape(side, side, -1), optimize=True)
    return resized.reshape(-1, positions.shape[-1])


def _averaging(before: int, after: int) -> np.ndarray:
    return np.asarray(jax.image.resize(np.eye(before, dtype=np.float32), (after, before), "bicubic"))


def _bicubic(before: int, after: int) -> np.ndarray:
    """The (after, before) matrix that interpolates, without averaging, and repeats the edges."""
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(centres - taps)
    weights = np.where(x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x**2 + 1, _CUBIC * (x - 1) * (x - 2) ** 2)
    return np.einsum("it,itj->ij", weights, np.eye(before)[taps.clip(0, before - 1)])


def variables(model: ClassTokenViT, head: bool) -> Iterator[tuple[str, Any]]:
    """Each of our variables under its name there."""
    yield "embeddings.cls_token", model.class_token
    yield "embeddings.position_embeddings", model.positions
    layers: dict[str, Any] = {"embeddings.patch_embeddings.projection": model.embed, "layernorm": model.norm}
    layers |= {"classifier": model.head} if head else {}
    for number, block in enumerate(model.blocks):
        place, is_dino = f"encoder.layer.{number}", block.mlp_scale is not None
        layers |= {f"{place}.{names[is_dino]}": getattr(block, ours) for ours, names in _LAYERS.items()}
        if is_dino:
            yield f"{place}.layer_scale1.lambda1", block.attention_scale
            yield f"{place}.layer_scale2.lambda1", block.mlp_scale
    for name, layer in layers.items():
        yield f"{name}.weight", layer.kernel if hasattr(layer, "kernel") else layer.scale
        yield f"{name}.bias", layer.bias
