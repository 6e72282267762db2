"""`train.models` has small Flax NNX models.

It also has three constants. `IMAGENET_MEAN` and `IMAGENET_STD` are the normalization that pretrained ResNets
expect, and `DEFAULT_AUTOENCODER` is the name of Stable Diffusion's VAE on the Hugging Face hub.
"""

# These files import one another relatively, because a checkout keeps this folder outside `train`.

from .airbench import Airbench
from .autoencoder import DEFAULT_AUTOENCODER, Autoencoder, load_autoencoder
from .convnet import ConvNet
from .layers import Projected, use_bfloat16
from .pretrained import IMAGENET_MEAN, IMAGENET_STD, backbone_of, load_pretrained, weights_digest
from .resnet import ResNet
from .segmenter import Detector, Segmenter
from .state_space import StateSpaceModel
from .transformer import TextEncoder, Transformer
from .two_towers import TwoTowers, sigmoid_loss
from .unet import CaptionedUNet, UNet, ddim_sample
from .vae import VAE, Gaussian
from .vit import ClassTokenViT, ViT
from .vit_weights import vit_settings

__all__ = [
    "DEFAULT_AUTOENCODER",
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "VAE",
    "Airbench",
    "Autoencoder",
    "CaptionedUNet",
    "ClassTokenViT",
    "ConvNet",
    "Detector",
    "Gaussian",
    "Projected",
    "ResNet",
    "Segmenter",
    "StateSpaceModel",
    "TextEncoder",
    "Transformer",
    "TwoTowers",
    "UNet",
    "ViT",
    "backbone_of",
    "ddim_sample",
    "load_autoencoder",
    "load_pretrained",
    "sigmoid_loss",
    "use_bfloat16",
    "vit_settings",
    "weights_digest",
]
