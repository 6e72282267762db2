"""The SigLIP task (Zhai et al. 2023), which learns to match images with their captions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL.Image import Image

import input_pipeline as ip
from input_pipeline.support import contact_sheet
from train import hosts, models
from train.cluster import with_progress
from train.tasks import probes, retrieval
from train.tasks.base import Batch, Scores, Task
from train.tasks.data import load_sources, unused_data_fields
from train.tasks.model_choice import choose_model, unused_model_fields
from train.tasks.pictures import wrapped
from train.tasks.text import (
    create_text_encoder,
    first_captions,
    require_captions,
    text_digests,
    tokenize_step,
    unused_text_fields,
)

# The picture has a row for each of a few captions: its own image, and those that it finds first.
_QUERIES, _FOUND = 8, 7
_CANDIDATES_IN_PICTURE = 512
_TEXTS_AT_ONCE = 256
_PHOTO_SIZE = 224
_ROTATED_SHARE = 0.3


class SigLIP(Task):
    """Trains an image tower and a text tower to match images with captions. Its name in a config is `siglip`.

    The image tower is `config.model` with a projection head. The text tower is a `train.models.TextEncoder`,
    configured by `config.text`.

    The loss is the sigmoid loss of Zhai et al. 2023. It compares all pairs in the global batch, on any number
    of hosts, so `accumulation_steps` must be 1. A caption does not count as a negative for an image if it is
    padding, belongs to a copy of that image, or has the same tokens as the image's own caption.

    **Your own model** is the image encoder. It is created with a `num_classes` of 1. It is called as
    `model.features(images)`, with no other arguments, and returns an array of shape `(B, size)`.

    **Metrics.**

    - `loss` is the sigmoid loss.
    - `batch_accuracy` is how often an image's best caption within its batch is its own.
    - `text_to_image_recall_at_1`, the main metric, is how often a caption ranks its own image first among all
      images of the split. It is also reported at 5 and at 10.
    - `image_to_text_recall_at_1` is the reverse, and is also reported at 5 and at 10. Any of an image's
      captions counts as a hit.

    For the recalls, copies of an image count as one image. The time that they take grows with the square of
    the split's size.

    **Pictures.** `retrieval.png` has a row for each of a few captions. It shows the caption's own image, and
    the seven that match it best among up to 512 images of the split.

    **Predictions.** `run.predict(images)` and `run.embed_texts(texts)` return unit vectors, whose dot product
    measures the match. An export holds the image tower.
    """

    data: Any
    headline = "text_to_image_recall_at_1"
    num_classes = 0
    class_names = None

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config = self.config
        if config.accumulation_steps > 1:
            raise ValueError("The sigmoid loss compares the whole batch. Set config.accumulation_steps to 1.")
        sources = load_sources(config)
        require_captions(self, sources["train"].info)
        size = config.image_size or (_PHOTO_SIZE if sources.are_photos else sources.image_shape[:2])
        options |= {"image_size": size, "augment": self.augmentation(size)}
        return ip.recipes.siglip(sources, tokenize_step(self), **options)

    def augmentation(self, size: Any) -> ip.Transform:
        """Returns the steps that bring a training image to `size`."""
        config, least_area = self.config, self.config.pipeline.least_area
        if least_area < 1:
            steps: list[ip.Transform] = [
                ip.random_resized_crop(size, scale=(least_area, 1), method="bicubic")
            ]
        else:
            steps = [ip.resize(size, method="bicubic")]
        if config.flip:
            steps.append(ip.random_flip())
        if config.rotation:
            steps.append(ip.maybe(ip.random_rotate(config.rotation), p=_ROTATED_SHARE))
        if jitter := config.jitter:
            steps.append(
                ip.color_jitter(brightness=jitter, contrast=jitter, saturation=jitter, hue=jitter / 8)
            )
        if config.gray:
            steps.append(ip.maybe(ip.grayscale(), p=config.gray))
        return ip.chain(*steps)

    def unused_fields(self) -> dict[str, str]:
        unused = unused_model_fields(self.config) | unused_data_fields(self.config, self.data)
        return unused | unused_text_fields(self)

    def other_inputs(self) -> dict[str, str]:
        return text_digests(self)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        config = self.config
        encoder = choose_model(config, self.run_context.code)(self.image_shape, 1, rngs=rngs)
        text_encoder = create_text_encoder(self, config.projection.outputs, rngs)
        return models.TwoTowers(
            encoder, self.image_shape, text_encoder, **config.projection, bias=config.logit_bias, rngs=rngs
        )

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        """Scores each image against every caption of the global batch."""
        logits = model.logits(model(batch["image"]), model.embed_texts(batch["tokens"], batch["token_mask"]))
        is_negative = negative_pairs(batch)
        best_negative = logits.max(axis=1, where=is_negative, initial=-jnp.inf)
        return {
            "loss": models.sigmoid_loss(logits, is_negative),
            "batch_accuracy": logits.diagonal() > best_negative,
        }

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, dict[str, float]]:
        """Scores retrieval among all of a split's images and captions."""
        scores = {}
        for split in splits:
            batches = with_progress(self.data.retrieval(split), f"Embedding {split}")
            rows: Any = probes.collect_features(functools.partial(_embedded_rows, model), batches)
            real = [rows[name][rows["mask"]] for name in ("images", "image_hash", "texts", "caption_mask")]
            scores[split] = retrieval.recalls(retrieval.merge_repeats(*real))
        return scores

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        return model(batch["image"])

    def embed_texts(self, model: Any, texts: Sequence[str]) -> np.ndarray:
        rows = tokenize_step(self).encode(texts)
        parts = [np.zeros((0, self.config.projection.outputs), np.float32)]
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = {name: values[start : start + _TEXTS_AT_ONCE] for name, values in rows.items()}
            parts.append(hosts.to_host(_embed_texts(model, part["tokens"], part["token_mask"])))
        return np.concatenate(parts)

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image]:
        whole = self.data.eval(split)
        source = whole.source.select(slice(None, None, 1 + len(whole.source) // _CANDIDATES_IN_PICTURE))
        batches = ip.eval_batches(
            source, whole.batch_size, transform=whole.transform, sharding=whole.sharding
        )
        parts = [hosts.to_host((batch["image"], _embed_images(model, batch["image"]))) for batch in batches]
        images, vectors = (np.concatenate(each)[: len(source)] for each in zip(*parts, strict=True))
        queries = np.unique(np.linspace(0, len(source) - 1, _QUERIES).astype(int))
        captions = first_captions(self, source, queries)
        found = np.argsort(-self.embed_texts(model, captions) @ vectors.T, axis=1)[:, :_FOUND]
        labels = []
        for query, caption, row in zip(queries, captions, found, strict=True):
            labels.append(wrapped(caption))
            labels += [f"{n}: right" if image == query else str(n) for n, image in enumerate(row, 1)]
        tiles = images[np.column_stack([queries, found]).ravel()]
        return {"retrieval": contact_sheet(tiles, labels, columns=1 + found.shape[1])}


def negative_pairs(batch: Batch) -> jax.Array:
    """Returns, at [i, j], whether the caption of row j counts as wrong for the image of row i.

    It does not if row j is padding, shows the same image, or has the same tokens as row i.
    """

    def are_equal(values: jax.Array) -> jax.Array:
        return (values[:, None] == values).all(axis=-1)

    is_same_text = are_equal(jnp.where(batch["token_mask"], batch["tokens"], -1))
    is_same_image = batch["id"][:, None] == batch["id"]
    if "image_hash" in batch:
        is_same_image |= are_equal(batch["image_hash"])
    return batch.get("mask", batch["id"] >= 0) & ~is_same_image & ~is_same_text


@jax.jit
def _embed_images(model: Any, images: jax.Array) -> jax.Array:
    return model(images)


@jax.jit
def _embed_texts(model: Any, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
    return model.embed_texts(tokens, token_mask)


@jax.jit
def _embedded_rows(model: Any, batch: Batch) -> Batch:
    """Embeds a batch that has every caption of each image."""
    texts = jax.vmap(model.embed_texts, in_axes=1, out_axes=1)(batch["tokens"], batch["token_mask"])
    kept = {name: batch[name] for name in ("mask", "image_hash", "caption_mask")}
    return kept | {"images": model(batch["image"]), "texts": texts}
