"""SigLIP's pipeline (Zhai et al. 2023): each image with one of its captions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.loading.loader import EvalBatches, eval_batches
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, text_for_evaluation, with_normalization
from input_pipeline.recipes.image_classification import PHOTO_SIZE
from input_pipeline.recipes.splits import Data, split_sources, with_text_in_each
from input_pipeline.sources.image_hashes import WithImageHashes
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.geometry import Size, height_and_width, resize
from input_pipeline.transforms.text import tokenize
from input_pipeline.transforms.tokenizers import END_TOKEN, siglip_tokenizer

_TEXT_LENGTH = 64


class ImageTextRecipe(Recipe):
    """The recipe that `siglip` returns. Its `eval` has the first caption of each image."""

    def retrieval(self, split: str = "test") -> EvalBatches:
        """Returns one exact pass that has every caption, as `tokenize` gives them with `captions="all"`."""
        plain = self.eval(split)
        steps = [
            dataclasses.replace(step, captions="all") if isinstance(step, tokenize) else step
            for step in plain.transform.steps
        ]
        return eval_batches(plain.source, plain.batch_size, transform=chain(*steps), sharding=plain.sharding)


def siglip(
    name: Data,
    text: tokenize | Callable[[str], Sequence[int]] | None = None,
    *,
    image_size: Size = PHOTO_SIZE,
    augment: Transform | None = None,
    batch_size: int = 256,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> ImageTextRecipe:
    """Makes pairs of an image and a caption, as SigLIP takes them.

    Images are squashed to one size by the bicubic filter, with no crop. Training draws one of an image's
    captions at each visit.

    Args:
        name: As for `classification`. Labels are not needed.
        text: A `tokenize` step, or a tokenizer to use by SigLIP's rules: the field "caption", 64 tokens, a
            sticky end token of 1, and padding of 1. The default is `siglip_tokenizer()`.
        image_size: The images' new size.
        augment: Replaces the resize in training, and must give images of `image_size`.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order, the captions and the augmentation.
        data_dir: As for `load`.
        roles: As for `load`.
        sharding: As for `Loader`.
        order: As for `Loader`.
        splits: As for `classification`.

    Returns:
        A recipe whose batches have "image", float32 on -1 to 1, "tokens", "token_mask" and "image_hash". Rows
        with equal hashes show the same image, so a contrastive loss must not count them as negatives.

    Raises:
        ValueError: If the data has no captions.
    """
    if not isinstance(text, tokenize):
        rules: dict[str, Any] = {"end": "sticky", "end_token": END_TOKEN, "pad_token": END_TOKEN}
        text = tokenize(siglip_tokenizer() if text is None else text, _TEXT_LENGTH, **rules)
    sources = with_text_in_each(
        split_sources(name, splits, data_dir=data_dir, roles=roles, box_format=""), text.field
    )
    has_size = sources.image_shape[:2] == height_and_width(image_size)
    squash = chain() if has_size else resize(image_size, method="bicubic")
    augment, scaling = with_normalization(augment or squash)
    return ImageTextRecipe(
        {split: WithImageHashes(source) for split, source in sources.items()},
        info=sources.info,
        train_transform=chain(augment, text),
        eval_transform=chain(squash, scaling, text_for_evaluation(text)),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
