"""How timm and torchvision keep a ResNet, and what that is in ours."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .resnet import ResNet


def arrays_for(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """PyTorch keeps kernels as (out, in, height, width), and Flax as (height, width, in, out)."""
    return {name: np.transpose(x, (2, 3, 1, 0)) if x.ndim == 4 else x.T for name, x in tensors.items()}


def variables(model: ResNet, head: bool) -> Iterator[tuple[str, Any]]:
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
