"""Whole pipelines in one call: a training stream, evaluation passes, and what the data holds."""

from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.image_classification import classification
from input_pipeline.recipes.long_range_arena import lra

__all__ = ["Recipe", "classification", "lra"]
