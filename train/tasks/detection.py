"""The object detection task, which learns a heat map of centres and the distances to each box's edges."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image

import input_pipeline as ip
from input_pipeline import support
from train import hosts
from train.cluster import with_progress
from train.tasks import probes
from train.tasks.average_precision import coco_scores
from train.tasks.base import Batch, Scores, Task
from train.tasks.data import load_sources, unused_data_fields
from train.tasks.model_choice import call_model, choose_model, unused_model_fields
from train.tasks.pictures import side_by_side

_STRIDE = 4
_MAX_BOXES, _MIN_SCORE, _MIN_SCORE_DRAWN = 100, 0.01, 0.15
_CANDIDATES = 300  # This many peaks of an image are considered.
_MAX_OVERLAP = 0.6  # Boxes with a larger IoU are taken to show the same object.
_AGREEMENT_POWER = 4  # A score is multiplied by this power of the mean IoU of the boxes that voted for it.
_SPREAD = 0.09  # The standard deviation of a box's Gaussian, as a share of its side (Liu et al. 2020).
_LOGIT_OFFSET, _DISTANCE_UNIT = -4.0, 16.0  # An output of 0 stands for a rare object of medium size.
_BOX_WEIGHT = 5.0
_EXAMPLES_IN_PICTURE = 8


class Detection(Task):
    """Trains an anchor-free object detector. Its name in a config is `detection`.

    The model works at a quarter of the image's resolution. For each cell, it predicts whether an object of
    each class is centred there, and the distances to the four edges of that object's box. Keypoints are not
    learned.

    **Your own model** is called as `model(images)`, at any height and width. It returns an array of shape
    `(B, ceil(H / 4), ceil(W / 4), num_classes + 4)`.

    - The first `num_classes` channels score the classes. The task subtracts 4 from them to get the logits, so
      an output of 0 means that an object is unlikely.
    - The last four channels are `log(distance / 16)`, for the distances in pixels from the cell's centre to
      the left, top, right and bottom edges.

    **Metrics.**

    - `loss` is `centre_loss` plus 5 times `box_loss`. The first is a focal loss on the centres, and the
      second is a GIoU loss on the boxes.
    - `mean_average_precision`, the main metric, is COCO's mAP as `pycocotools` computes it. It averages over
      IoU thresholds from 0.5 to 0.95, with up to 100 boxes per image. The boxes are first mapped back to the
      original images. Crowds and difficult objects count neither as misses nor as false positives.
    - The same name with the suffix `_50` or `_75` is the score at one IoU threshold. With `_small`, `_medium`
      or `_large`, it is the score for one range of areas, if the split has such objects.
    - `class_average_precision` has the score of each class that the split contains.

    **Pictures.** `boxes.png` shows the true boxes of some images, beside the predicted boxes that score 0.15
    or more.

    **Predictions** are the best 100 boxes of each image that score 0.01 or more, so apply your own threshold.
    The scores rank the boxes, but are lower than probabilities would be.

    - `run.predict(images)` returns a dict for each image, with `boxes`, `box_labels` and `scores`, best
      first.
    - `--mode=predict` writes `predictions.json` in COCO's results format.
    - An export returns an array of shape `(B, 100, 6)`. A row holds the left, top, right and bottom edges in
      the pixels of the export's input, then the score and the class. An unused row has the class -1.
    """

    answers = "boxes"
    headline = "mean_average_precision"

    def load_data(self, **options: Any) -> ip.recipes.Recipe:
        config, jitter = self.config, self.config.jitter
        if config.image_size is None:
            raise ValueError("Detection needs config.image_size, the size that each image is fitted into.")
        steps: list[ip.Transform] = []
        if config.vertical_flip:
            steps.append(ip.random_vertical_flip())
        if jitter:
            steps.append(ip.color_jitter(brightness=jitter, contrast=jitter, saturation=jitter))
        sources = load_sources(config, box_format=config.box_format)
        # The model learns no keypoints, so they must not keep the images from being flipped.
        sources = {split: support.without_fields(source, ["keypoints"]) for split, source in sources.items()}
        options |= {name: config[name] for name in ("image_size", "flip", "antialias")}
        return ip.recipes.detection(sources, augment=ip.chain(*steps), **config.pipeline, **options)

    def unused_fields(self) -> dict[str, str]:
        return unused_model_fields(self.config) | unused_data_fields(self.config, self.data)

    def create_model(self, rngs: nnx.Rngs) -> nnx.Module:
        return choose_model(self.config, self.run_context.code)(self.image_shape, self.num_classes, rngs=rngs)

    def _outputs(
        self, model: Any, images: jax.Array, rngs: nnx.Rngs | None, training: bool
    ) -> tuple[Any, ...]:
        """Returns each cell's logits and box, and the x and y of its centre."""
        height, width = (-(-side // _STRIDE) for side in images.shape[1:3])
        shape = len(images), height, width, self.num_classes + 4
        outputs = call_model(model, images, shape=shape, rngs=rngs, training=training)
        centres = (jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), axis=-1) + 0.5) * _STRIDE
        distances = _DISTANCE_UNIT * jnp.exp(outputs[..., -4:].clip(-8, 8))
        boxes = jnp.concatenate([centres - distances[..., :2], centres + distances[..., 2:]], axis=-1)
        return outputs[..., :-4] + _LOGIT_OFFSET, boxes, centres

    def score(self, model: Any, batch: Batch, rngs: nnx.Rngs, *, training: bool) -> dict[str, jax.Array]:
        logits, boxes, centres = self._outputs(model, batch["image"], rngs, training)
        is_crowd = batch.get("box_crowd", jnp.zeros(batch["box_labels"].shape, bool))
        truth = batch["boxes"], batch["box_labels"], is_crowd
        centre_loss, box_loss, count = jax.vmap(_losses, (0, 0, None, 0, 0, 0))(
            logits, boxes, centres, *truth
        )
        # Training weighs every box alike. In evaluation, an example's loss must not depend on its batch.
        count = jnp.maximum(count.mean() if training else count, 1)
        losses = {"centre_loss": centre_loss / count, "box_loss": box_loss / count}
        return {"loss": losses["centre_loss"] + _BOX_WEIGHT * losses["box_loss"], **losses}

    def predict(self, model: Any, batch: Batch) -> jax.Array:
        """Returns (B, 100, 6): each box's edges, score and class, best first. Unused rows have class -1."""
        logits, boxes, _ = self._outputs(model, batch["image"], None, training=False)
        return jax.vmap(_best_boxes)(nnx.sigmoid(logits), boxes)

    def extra_scores(self, model: Any, splits: Sequence[str]) -> dict[str, Any]:
        """Scores the predictions in the original images, against the boxes as the source has them."""
        predict, scores = self._compiled_predict, {}
        for split in splits:
            batches = self.data.eval(split)
            rows: Any = probes.collect_features(
                lambda x: predict(model, x), with_progress(batches, f"Detecting in {split}")
            )
            found = rows["found"][rows["mask"]]
            found[..., :4] = batches.original_boxes(found[..., :4], np.arange(len(found)))
            scores[split] = coco_scores(batches.source, found, self.class_names or [])
        return scores

    @functools.cached_property
    def _compiled_predict(self) -> Any:
        return jax.jit(lambda model, batch: {"found": self.predict(model, batch), "mask": batch["mask"]})

    def pictures(self, model: Any, split: str, scores: Scores) -> dict[str, Image.Image]:
        first = next(iter(self.data.eval(split)))
        batch = hosts.to_host(first | self._compiled_predict(model, first))
        versions: dict[str, list[np.ndarray]] = {"truth": [], "answer": []}
        for row in np.flatnonzero(batch["mask"])[:_EXAMPLES_IN_PICTURE]:
            picture = Image.fromarray(support.to_rgb(batch["image"][row][None])[0])
            found = batch["found"][row]
            found = found[found[:, 4] >= _MIN_SCORE_DRAWN]
            truth = {name: batch[name][row] for name in ("boxes", "box_labels")}
            answer = {"boxes": found[:, :4], "box_labels": found[:, 5].astype(int)}
            for version, objects in {"truth": truth, "answer": answer}.items():
                outlined = support.outlined(picture, objects, 1, self.class_names or ())
                versions[version].append(np.asarray(outlined) / 127.5 - 1)
        return {"boxes": side_by_side(versions, max_columns=4)}


def _losses(
    logits: jax.Array,
    boxes: jax.Array,
    centres: jax.Array,
    truth: jax.Array,
    labels: jax.Array,
    is_crowd: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns one image's summed centre loss, summed box loss and number of boxes.

    Cells inside a crowd are not penalized for predicting the crowd's class.
    """
    is_object = (labels >= 0) & ~is_crowd
    own_class = labels[:, None] == jnp.arange(logits.shape[-1])
    middles, sides = (truth[:, :2] + truth[:, 2:]) / 2, truth[:, 2:] - truth[:, :2]
    # Each box has a Gaussian over the cells, which is scaled to be 1 in the cell nearest to its middle.
    distances = (((centres[:, :, None] - middles) / jnp.maximum(_SPREAD * sides, 1)) ** 2).sum(axis=-1)
    gaussians = jnp.exp((distances.min(axis=(0, 1)) - distances) / 2) * is_object
    nearest, closeness = gaussians.argmax(axis=-1), gaussians.max(axis=-1)
    heat = closeness[..., None] * own_class[nearest]
    is_inside = ((centres[:, :, None] >= truth[:, :2]) & (centres[:, :, None] <= truth[:, 2:])).all(axis=-1)
    in_crowd = (is_inside & is_crowd).astype(jnp.float32) @ own_class.astype(jnp.float32) > 0
    probabilities = nnx.sigmoid(logits)
    positive_term = (1 - probabilities) ** 2 * nnx.log_sigmoid(logits)
    negative_term = (1 - heat) ** 4 * probabilities**2 * nnx.log_sigmoid(-logits) * ~in_crowd
    weights = closeness / jnp.maximum(gaussians.sum(axis=(0, 1)), 1)[nearest]
    box_loss = (weights * (1 - _overlap(boxes, truth[nearest], generalized=True))).sum()
    return -jnp.where(heat > 0.999, positive_term, negative_term).sum(), box_loss, is_object.sum()


def _overlap(first: jax.Array, second: jax.Array, *, generalized: bool = False) -> jax.Array:
    """Returns the intersection over union of arrays of boxes, or its generalization (Rezatofighi 2019)."""

    def area(starts: jax.Array, ends: jax.Array) -> jax.Array:
        return jnp.maximum(ends[..., 2:] - starts[..., :2], 0).prod(axis=-1)

    low, high = jnp.minimum(first, second), jnp.maximum(first, second)
    shared, hull = area(high, low), area(low, high)
    union = area(first, first) + area(second, second) - shared
    return shared / union - (1 - union / hull if generalized else 0)


def _best_boxes(scores: jax.Array, boxes: jax.Array) -> jax.Array:
    """Returns the best peaks of one image's smoothed scores, without those that overlap a better one.

    A peak's box is the weighted mean of the cells' boxes that overlap its own (Gidaris and Komodakis 2015).
    The more those boxes disagree, the more its score is lowered, so that precise boxes come first.
    """
    smoothed = nnx.avg_pool(scores, (3, 3), padding="SAME")
    peaks = jnp.where(smoothed == nnx.max_pool(smoothed, (3, 3), padding="SAME"), smoothed, 0)
    best, places = jax.lax.top_k(peaks.ravel(), min(_CANDIDATES, peaks.size))
    cells, labels = jnp.divmod(places, scores.shape[-1])
    boxes, scores = boxes.reshape(-1, 4), scores.reshape(-1, scores.shape[-1])
    votes = scores.T[labels] * (_overlap(boxes[cells, None], boxes) > _MAX_OVERLAP)
    votes /= votes.sum(axis=1, keepdims=True).clip(1e-20)
    chosen = jnp.matmul(votes, boxes, precision="highest")
    is_same = (_overlap(chosen[:, None], chosen) > _MAX_OVERLAP) & (labels[:, None] == labels)
    best *= (votes * _overlap(chosen[:, None], boxes)).sum(axis=1) ** _AGREEMENT_POWER
    is_kept = ~jnp.triu(is_same, 1).any(axis=0) & (best >= _MIN_SCORE)
    rows = jnp.where(is_kept[:, None], jnp.c_[chosen, best, labels], jnp.array([0, 0, 0, 0, 0, -1]))
    return rows[jnp.argsort(-rows[:, 4])[:_MAX_BOXES]]
