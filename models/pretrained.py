"""Loading PyTorch's weights into our models, without torch."""

from pathlib import Path

import safetensors.numpy

from . import resnet_weights, vit_weights
from ._hub import local_file
from .class_token_vit import ClassTokenViT
from .resnet import ResNet

# The ResNets' weights expect (pixel / 255 - IMAGENET_MEAN) / IMAGENET_STD.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_pretrained(
    model: ResNet | ClassTokenViT, weights: str | Path, *, head: bool = True, antialias: bool = False
) -> None:
    """Sets `model`'s parameters and batch statistics in place.

    Args:
        model: A ResNet of the weights' depth, or a ClassTokenViT made with their `vit_settings`.
        weights: A safetensors file, or a Hugging Face repository such as "timm/resnet18.a1_in1k".
        head: Whether to load the classifier too. Leave it out for new classes.
        antialias: Whether a ViT's positions are averaged when they are shrunk for small images. The
            transformers package does not, though it gives DINOv2 much better features.
    """
    path = local_file(weights)
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}. Replace it.") from None
    if isinstance(model, ClassTokenViT):
        variables = dict(vit_weights.variables(model, head))
        arrays = vit_weights.arrays_for(model, tensors, antialias)
    elif any("cls_token" in name for name in tensors):
        raise ValueError(
            f"{weights} holds a Vision Transformer, not a ResNet. Load it into a ClassTokenViT, as "
            "--config.backbone=vit does."
        )
    else:
        variables, arrays = dict(resnet_weights.variables(model, head)), resnet_weights.arrays_for(tensors)
    wrong = [
        name for name, each in variables.items() if name not in arrays or arrays[name].shape != each.shape
    ]
    wrong += [name for name in arrays if ("conv" in name or "encoder" in name) and name not in variables]
    if wrong:
        raise ValueError(
            f"{weights} does not fit this {type(model).__name__}, starting at {wrong[0]}. Check the depth "
            "and classes."
        )
    for name, variable in variables.items():
        variable.set_value(arrays[name].astype(variable.dtype))
