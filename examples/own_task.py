"""Defines a task of your own for the train loop: filling in a hole. Run it as a script, or with

python -m train.main --config=configs/denoise.py --config.task=examples/own_task.py:Inpainting
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import input_pipeline as ip
import train


def cover(example: dict[str, jax.Array], key: jax.Array) -> dict[str, jax.Array]:
    image = example["image"]
    top, left = jax.random.randint(key, (2,), 0, min(image.shape[:2]) - 7)
    hole = jnp.zeros((8, 8, image.shape[2]))
    return {**example, "covered": jax.lax.dynamic_update_slice(image, hole, (top, left, 0))}


class Inpainting(train.Task):
    def load_data(self, **options: Any) -> ip.recipes.Recipe:  # batch_size, seed, data_dir, sharding
        name, data_dir = self.config.dataset, options["data_dir"]
        sources = {split: ip.load(name, split, data_dir=data_dir) for split in ("train", "test")}
        plain = ip.chain(ip.normalize(), ip.map_examples(cover))
        shifted = ip.chain(ip.random_crop(sources["train"].info.fields["image"].shape[:2], pad=2), plain)
        return ip.recipes.Recipe(sources, train_transform=shifted, eval_transform=plain, **options)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        channels = self.image_shape[-1]
        return nnx.Sequential(
            nnx.Conv(channels, 16, (5, 5), rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 16, (3, 3), kernel_dilation=3, rngs=rngs),
            nnx.relu,
            nnx.Conv(16, channels, (3, 3), rngs=rngs),
        )

    def score(self, model: Any, batch: dict[str, Any], rngs: nnx.Rngs, *, training: bool) -> dict[str, Any]:
        errors = model(batch["covered"]) - batch["image"]
        return {"loss": (errors**2).mean(axis=(1, 2, 3))}  # Give one value for each example.

    def predict(self, model: Any, batch: dict[str, Any]) -> jax.Array:  # Optional: to predict or export.
        return model(batch["image"])  # The caller's images have holes of their own, in mid-gray.

    def pictures(self, model: Any, split: str, scores: dict[str, Any]) -> dict[str, Any]:  # Optional.
        covered = self.examples_to_draw(split)["covered"][:8]
        return {"filled": ip.support.contact_sheet(jnp.concatenate([covered, model(covered)]), columns=8)}


if __name__ == "__main__":
    config = train.shipped_config("denoise")
    config.update(task=f"{__file__}:Inpainting", num_epochs=1)
    print(train.train_and_evaluate(config, sys.argv[1] if sys.argv[1:] else None)["eval"])
