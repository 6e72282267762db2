"""Whole pipelines in one call: a training stream, evaluation passes, and what the data holds."""

from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.big_transfer import transfer, transfer_splits
from input_pipeline.recipes.colored_digits import color_mnist
from input_pipeline.recipes.image_classification import classification
from input_pipeline.recipes.image_denoising import denoising
from input_pipeline.recipes.image_segmentation import segmentation
from input_pipeline.recipes.long_range_arena import lra
from input_pipeline.recipes.splitting import split_sources
from input_pipeline.recipes.two_views import contrastive
from input_pipeline.transforms.noise import noise_schedule

__all__ = ["Recipe", "classification", "color_mnist", "denoising", "lra", "noise_schedule", "transfer"]
__all__ += ["contrastive", "segmentation"]
__all__ += ["split_sources", "transfer_splits"]  # for a task that needs the sources first
