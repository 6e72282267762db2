"""The built-in tasks. Each defines its data, model, loss, metrics and pictures, and can be subclassed."""

from train.tasks.base import Samples
from train.tasks.classification import Classification
from train.tasks.detection import Detection
from train.tasks.diffusion import Denoise, Diffusion
from train.tasks.lra import LongRangeArena
from train.tasks.segmentation import Segmentation
from train.tasks.siglip import SigLIP
from train.tasks.simclr import SimCLR
from train.tasks.transfer import Transfer
from train.tasks.vae import Autoencoding

__all__ = [
    "Autoencoding",
    "Classification",
    "Denoise",
    "Detection",
    "Diffusion",
    "LongRangeArena",
    "Samples",
    "Segmentation",
    "SigLIP",
    "SimCLR",
    "Transfer",
]
