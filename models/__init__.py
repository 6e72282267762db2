"""Small Flax NNX models, one family a file."""

from models.convnet import ConvNet
from models.resnet import ResNet

__all__ = ["ConvNet", "ResNet"]
