"""Whole pipelines in one call: a training stream, evaluation passes, and what the data holds."""

from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.bit import transfer, transfer_splits
from input_pipeline.recipes.generative import color_mnist, denoising, latent_diffusion
from input_pipeline.recipes.image_classification import classification
from input_pipeline.recipes.image_segmentation import segmentation
from input_pipeline.recipes.image_text import siglip
from input_pipeline.recipes.object_detection import detection
from input_pipeline.recipes.sequences import lra
from input_pipeline.recipes.simclr import contrastive
from input_pipeline.recipes.splits import split_sources
from input_pipeline.transforms.noise import noise_schedule
from input_pipeline.transforms.tokenizers import siglip_tokenizer, word_tokenizer

__all__ = [
    "Recipe",
    "classification",
    "color_mnist",
    "contrastive",
    "denoising",
    "detection",
    "latent_diffusion",
    "lra",
    "noise_schedule",
    "segmentation",
    "siglip",
    "siglip_tokenizer",
    "split_sources",
    "transfer",
    "transfer_splits",
    "word_tokenizer",
]
