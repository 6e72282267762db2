"""Small Flax NNX models, one family a file.

They import one another relatively, because `train` loads them under another name beside a user's `models`.
"""

from .airbench import Airbench
from .class_token_vit import ClassTokenViT
from .convnet import ConvNet
from .ddim import ddim_sample
from .precision import use_bfloat16
from .pretrained import IMAGENET_MEAN, IMAGENET_STD, load_pretrained
from .projected import Projected
from .resnet import ResNet
from .segmenter import Segmenter
from .state_space import StateSpaceModel
from .transformer import Transformer
from .unet import UNet
from .vae import VAE
from .vit import ViT
from .vit_weights import vit_settings

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "VAE",
    "Airbench",
    "ClassTokenViT",
    "ConvNet",
    "Projected",
    "ResNet",
    "Segmenter",
    "StateSpaceModel",
    "Transformer",
    "UNet",
    "ViT",
    "ddim_sample",
    "load_pretrained",
    "use_bfloat16",
    "vit_settings",
]
