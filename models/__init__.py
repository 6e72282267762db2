"""Small Flax NNX models, one family a file."""

from models.convnet import ConvNet
from models.resnet import ResNet
from models.state_space import StateSpaceModel
from models.transformer import Transformer

__all__ = ["ConvNet", "ResNet", "StateSpaceModel", "Transformer"]
