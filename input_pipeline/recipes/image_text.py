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
        """Returns one pass over a split with every caption, as `tokenize` gives with `captions="all"`.

        Args:
            split: `"train"`, or one of `eval_splits`.
        """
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
    """Makes pairs of an image and a caption, as SigLIP uses them (Zhai et al. 2023).

    Images are resized to one size with the bicubic filter, without cropping. Training draws one of an image's
    captions at each visit, and evaluation uses the first. A held-out split that has no captions, such as
    COCO's `test2017`, is left out. If that is `"test"`, `"validation"` takes its place.

    Two rows of a batch may show the same image: when the batch spans two epochs, under a weighted order, or
    when the data has copies. Those rows have the same `"image_hash"`, whatever the augmentation did, so a
    contrastive loss can avoid counting them as negatives. It is a hash of the stored bytes, so a recompressed
    copy has a different one.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. Labels are not needed.
        text: A `tokenize` step, or a tokenizer. A tokenizer is used by SigLIP's rules: the field `"caption"`,
            64 tokens, `end="sticky"`, and 1 for both the end token and the padding. The default is
            `siglip_tokenizer()`.
        image_size: The new size of the images: the side of a square, or `(height, width)`.
        augment: A transform that replaces the resize in training. It must give images of `image_size`.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, with `"tokens"`, `"token_mask"` and
        `"image_hash"`.

        Its method `retrieval(split="test")` returns an evaluation pass with every caption of each image, as
        `tokenize` gives them with `captions="all"`.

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
