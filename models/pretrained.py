"""Loading timm's and torchvision's ResNet weights into ours, without torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from .resnet import ResNet

# These weights expect (pixel / 255 - IMAGENET_MEAN) / IMAGENET_STD.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_pretrained(model: ResNet, weights: str | Path, *, head: bool = True) -> None:
    """Sets `model`'s parameters and batch statistics in place.

    Args:
        model: A ResNet of the weights' depth.
        weights: A safetensors file, or a Hugging Face repository such as "timm/resnet18.a1_in1k".
        head: Whether to load the classifier too. Leave it out for new classes.
    """
    path = _local_file(weights)
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}. Replace it.") from None
    variables = dict(_variables(model, head))
    # PyTorch keeps kernels as (out, in, height, width), and Flax as (height, width, in, out).
    arrays = {name: np.transpose(x, (2, 3, 1, 0)) if x.ndim == 4 else x.T for name, x in tensors.items()}
    wrong = [
        name for name, each in variables.items() if name not in arrays or arrays[name].shape != each.shape
    ]
    wrong += [name for name in arrays if "conv" in name and name not in variables]
    if wrong:
        raise ValueError(
            f"{weights} does not fit this ResNet, starting at {wrong[0]}. Check the depth and classes."
        )
    for name, variable in variables.items():
        variable.set_value(arrays[name].astype(variable.dtype))


def _local_file(weights: str | Path) -> Path:
    path = Path(weights).expanduser()
    if path.exists():
        return path / "model.safetensors" if path.is_dir() else path
    if path.suffix == ".safetensors" or path.is_absolute():
        raise ValueError(
            f"There is no file {path}. Give a safetensors file, or a name such as timm/resnet18.a1_in1k."
        )
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(
            f"Downloading {weights} needs huggingface_hub, which cannot be imported ({error}). "
            "Run: pip install huggingface-hub. Or give the path of its model.safetensors."
        ) from error
    cached = huggingface_hub.try_to_load_from_cache(str(weights), "model.safetensors")
    try:
        return Path(
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(str(weights), "model.safetensors")
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise ValueError(
            f"Could not get {weights} from the Hugging Face hub ({type(error).__name__}). Check the name, "
            f"or fetch https://huggingface.co/{weights}'s model.safetensors and give its path."
        ) from error


def _variables(model: ResNet, head: bool) -> Iterator[tuple[str, Any]]:
    """Each of our variables under PyTorch's name for it."""
    layers = [("conv1", "bn1", model.stem)]
    places = [
        f"layer{stage}.{index}" for stage, count in enumerate(model.counts, 1) for index in range(count)
    ]
    for place, block in zip(places, model.blocks, strict=True):
        layers += [(f"{place}.conv{n}", f"{place}.bn{n}", layer) for n, layer in enumerate(block.layers, 1)]
        if block.shortcut is not None:
            layers.append((f"{place}.downsample.0", f"{place}.downsample.1", block.shortcut))
    for conv, norm, layer in layers:
        yield f"{conv}.weight", layer.conv.kernel
        yield f"{norm}.weight", layer.norm.scale
        yield f"{norm}.bias", layer.norm.bias
        yield f"{norm}.running_mean", layer.norm.mean
        yield f"{norm}.running_var", layer.norm.var
    if head:
        yield "fc.weight", model.head.kernel
        yield "fc.bias", model.head.bias
