"""Loads weights that were saved from PyTorch into the models here, without importing PyTorch."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from .resnet import ResNet
from .vit import ClassTokenViT
from .vit_weights import WEIGHTS_FILE, local_file, vit_arrays, vit_variables

# The ResNets' weights expect (pixel / 255 - IMAGENET_MEAN) / IMAGENET_STD.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The only tensors that may go unused: those that play no part in a model's features, and its classifier.
_NOT_NEEDED = re.compile(
    r".*\.num_batches_tracked|embeddings\.mask_token|(pooler\.dense|fc|classifier)\.(weight|bias)"
)


def load_pretrained(
    model: ResNet | ClassTokenViT, weights: str | Path, *, head: bool = True, antialias: bool = False
) -> None:
    """Loads published weights into a `ResNet` or a `ClassTokenViT`, in place. PyTorch is not needed.

    A ResNet takes the weights of timm and torchvision. They expect inputs that are normalized as
    `(pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD`, with the two constants in `train.models`.

    A `ClassTokenViT` takes the weights of ViT and DINOv2 as `transformers` saves them, and then computes the
    same features as that package. Its position embeddings are resized to the model's image size.
    `vit_settings` gives the normalization that it expects.

    Args:
        model: A `ResNet` with the depth of the weights, or a `ClassTokenViT` made from their `vit_settings`.
        weights: A repository on the Hugging Face hub such as `timm/resnet18.a1_in1k`, a safetensors file, or
            a folder with `model.safetensors`.
        head: Whether to load the classifier too. Pass False if your classes are different.
        antialias: Whether to antialias when a ViT's position embeddings are shrunk for small images.
            `transformers` does not, but it gives DINOv2 much better features on such images. The `transfer`
            task turns it on.

    Raises:
        ValueError: If the weights cannot be found or read, or do not fit the model. That includes any tensor
            that the model does not use, other than a classifier, a pooler or a mask token.
    """
    tensors = read_tensors(weights)
    if isinstance(model, ClassTokenViT):
        variables = dict(vit_variables(model, head))
        arrays = vit_arrays(model, tensors, antialias)
    elif backbone_of(weights) == "vit":
        raise ValueError(
            f"{weights} holds a Vision Transformer, not a ResNet. Load it into a ClassTokenViT, as "
            "--config.backbone=vit does."
        )
    else:
        variables, arrays = dict(_resnet_variables(model, head)), flax_layouts(tensors)
    others = {name for name in arrays.keys() - variables.keys() if _NOT_NEEDED.fullmatch(name)}
    arrays = {name: array for name, array in arrays.items() if name not in others}
    advice = "Check the depth and classes, or choose a plain ResNet, ViT or DINOv2."
    set_variables(model, variables, arrays, weights, advice)


def read_tensors(weights: str | Path, name: str = WEIGHTS_FILE) -> dict[str, np.ndarray]:
    """Returns the tensors of a safetensors file. The arguments are those of `local_file`."""
    with _reading(weights, name) as path:
        return safetensors.numpy.load_file(path)


def flax_layouts(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Transposes kernels from PyTorch's (out, in, height, width) to Flax's (height, width, in, out)."""
    return {name: np.transpose(x, (2, 3, 1, 0)) if x.ndim == 4 else x.T for name, x in tensors.items()}


def set_variables(
    model: object,
    variables: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    weights: str | Path,
    advice: str,
) -> None:
    """Gives each of a model's variables the array of its name.

    Raises:
        ValueError: The names or the shapes differ. The message names `weights`, and ends with `advice`.
    """
    mismatched = [
        name for name, each in variables.items() if name not in arrays or arrays[name].shape != each.shape
    ]
    if mismatched:
        raise ValueError(
            f"{weights} does not fit this {type(model).__name__}, starting at {mismatched[0]}. {advice}"
        )
    unused = sorted(arrays.keys() - variables.keys())
    if unused:
        raise ValueError(
            f"{weights} has {len(unused)} tensor(s) that this {type(model).__name__} has no place for, "
            f"such as {unused[0]}. {advice}"
        )
    for name, variable in variables.items():
        variable.set_value(arrays[name].astype(variable.dtype))


def backbone_of(weights: str | Path) -> str:
    """Returns `"vit"` if some published weights have a class token, and `"resnet"` otherwise.

    Args:
        weights: A repository on the Hugging Face hub, a safetensors file, or a folder with
            `model.safetensors`.
    """
    with _reading(weights) as path, safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
    return "vit" if any("cls_token" in name for name in names) else "resnet"


def weights_digest(weights: str | Path) -> str:
    """Returns the SHA-256 of the safetensors file of some published weights, in hexadecimal.

    Args:
        weights: A repository on the Hugging Face hub, a safetensors file, or a folder with
            `model.safetensors`.
    """
    with local_file(weights).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _reading(weights: str | Path, name: str = WEIGHTS_FILE) -> Iterator[Path]:
    """Yields the weights' file, and turns the block's failure to parse it into a ValueError."""
    path = local_file(weights, name)
    try:
        yield path
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}. Replace it.") from None


def _resnet_variables(model: ResNet, head: bool) -> Iterator[tuple[str, Any]]:
    """Yields each of the model's variables with the name that timm and torchvision give it."""
    layers = [("conv1", "bn1", model.stem)]
    prefixes = [
        f"layer{stage}.{index}" for stage, count in enumerate(model.counts, 1) for index in range(count)
    ]
    for prefix, block in zip(prefixes, model.blocks, strict=True):
        layers += [(f"{prefix}.conv{n}", f"{prefix}.bn{n}", layer) for n, layer in enumerate(block.layers, 1)]
        if block.shortcut is not None:
            layers.append((f"{prefix}.downsample.0", f"{prefix}.downsample.1", block.shortcut))
    for conv, norm, layer in layers:
        yield f"{conv}.weight", layer.conv.kernel
        yield f"{norm}.weight", layer.norm.scale
        yield f"{norm}.bias", layer.norm.bias
        yield f"{norm}.running_mean", layer.norm.mean
        yield f"{norm}.running_var", layer.norm.var
    if head:
        yield "fc.weight", model.head.kernel
        yield "fc.bias", model.head.bias
