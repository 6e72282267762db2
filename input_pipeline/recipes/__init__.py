"""Whole pipelines in one call: a training stream, evaluation passes, and what the data holds."""

from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.image_classification import classification

__all__ = ["Recipe", "classification"]
