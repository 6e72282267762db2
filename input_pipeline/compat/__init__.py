"""Drop-in versions of six input modules that JAX projects copy. See docs/migrating.md.

Import the one that you need: `from input_pipeline.compat import bit`.
"""

__all__ = ["avae", "bit", "cifar", "diffusion", "flax_imagenet", "lra"]
