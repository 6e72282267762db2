"""Small Flax NNX models, one family a file."""

from models.convnet import ConvNet
from models.ddim import ddim_sample
from models.precision import use_bfloat16
from models.pretrained import IMAGENET_MEAN, IMAGENET_STD, load_pretrained
from models.resnet import ResNet
from models.state_space import StateSpaceModel
from models.transformer import Transformer
from models.unet import UNet
from models.vae import VAE

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "VAE",
    "ConvNet",
    "ResNet",
    "StateSpaceModel",
    "Transformer",
    "UNet",
    "ddim_sample",
    "load_pretrained",
    "use_bfloat16",
]
