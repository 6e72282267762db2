"""Defines `Recipe`, which every recipe returns, and the pieces of chain that several recipes share."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.loading.loader import EvalBatches, Loader, eval_batches
from input_pipeline.orders.order import Order
from input_pipeline.recipes.splits import Data, split_sources
from input_pipeline.schema import BYTES, Info, unknown_name
from input_pipeline.sources.classes import has_classes
from input_pipeline.sources.roles import Roles
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import Scaling, normalize
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.geometry import Size, height_and_width, resize, resize_to_fill
from input_pipeline.transforms.labels import as_class_numbers
from input_pipeline.transforms.state import ranges_agree
from input_pipeline.transforms.text import tokenize
from input_pipeline.transforms.views import Views


class Recipe:
    """The data for a task: a training loader, and an evaluation pass over each split.

    Class labels that are booleans, or a column of width one, become one int32 for each example. A recipe can
    be pickled if its sources and transforms can.

    Args:
        sources: A dict with a source for each split, including `"train"`. It may also be anything else that
            `split_sources` takes.
        train_transform: The transform for training. Give both transforms or neither.
        eval_transform: The transform for every evaluation pass.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        info: Replaces the default value of the attribute `info`.

    Attributes:
        train: The `Loader` for training.
        info: The `Info` of the train split, with the classes of every split.
        eval_splits: The names of the held-out splits.

    Raises:
        ValueError: If only one transform is given, or a transform does not fit the data.

    Example:
        sources = {split: ip.load("mnist", split) for split in ("train", "test")}
        augment = ip.chain(ip.random_crop(28, pad=2), ip.normalize())
        data = ip.recipes.Recipe(sources, train_transform=augment, eval_transform=ip.normalize())
    """

    def __init__(
        self,
        sources: Data,
        *,
        train_transform: Transform | None = None,
        eval_transform: Transform | None = None,
        batch_size: int = 256,
        seed: int = 0,
        data_dir: StrPath | None = None,
        roles: Roles | None = None,
        sharding: Sharding | None = None,
        order: Order | None = None,
        info: Info | None = None,
    ) -> None:
        if (train_transform is None) != (eval_transform is None):
            raise ValueError(
                "Give both train_transform and eval_transform, so that evaluation scales pixels as training "
                "does. chain() changes nothing."
            )
        if info is None or roles or not isinstance(sources, Mapping):
            sources = split_sources(sources, data_dir=data_dir, roles=roles)
            info = info or sources.info
        transform = _with_class_numbers(train_transform or chain(), sources["train"].info)
        self.train = Loader(
            sources["train"], batch_size, seed=seed, transform=transform, sharding=sharding, order=order
        )
        self.info = info
        self.eval_splits = tuple(split for split in sources if split != "train")
        # Evaluation keeps one seed, so runs with different seeds are scored on the same noise.
        self._passes = {
            split: eval_batches(
                source,
                batch_size,
                transform=_with_class_numbers(eval_transform or chain(), source.info),
                sharding=sharding,
            )
            for split, source in sources.items()
        }

    def _repr_html_(self) -> str:
        """Returns what a notebook shows: the splits, the two chains and the start of the training stream."""
        sizes = ", ".join(f"{len(each.source):,} in {split}" for split, each in self._passes.items())
        evaluation = "eval transform", repr(self.eval("train").transform)
        return self.train.as_html("Recipe for", size=sizes, info=self.info, more=[evaluation])

    def eval(self, split: str = "test") -> EvalBatches:
        """Returns one pass over a split with the evaluation transform, as `eval_batches` makes it.

        Args:
            split: `"train"`, or one of `eval_splits`.

        Raises:
            ValueError: If the recipe has no such split.
        """
        if split not in self._passes:
            raise unknown_name("split", split, self._passes)
        return self._passes[split]


def _with_class_numbers(transform: Transform, info: Info) -> Transform:
    """Adds a step that turns boolean labels, or a column of width one, into class numbers.

    The step goes as late as it can, so that it does not keep earlier steps from running on the host.
    """
    if not has_classes(info):
        return transform
    label = info.fields["label"]
    if not label.shape and label.dtype != bool:
        return transform

    def can_go_first(step: Any) -> bool:
        return step.changes_only_images or isinstance(step, map_numpy | Views)

    first = list(itertools.takewhile(can_go_first, transform.steps))
    return chain(*first, as_class_numbers(), *transform.steps[len(first) :])


def with_normalization(augment: Transform) -> tuple[Transform, Transform]:
    """Returns `augment` with its pixels normalized once, and the step that gives evaluation that scale.

    A user's function may undo a `normalize` before it. The recipe's own is then added, and the loader checks
    that pixels are not scaled twice.
    """
    rescaling = [step for step in chain(augment).steps if not step.keeps_range]
    last = rescaling[-1] if rescaling else None
    if isinstance(last, Scaling) and not ranges_agree(last.scaled(BYTES), BYTES):
        return augment, last
    return chain(augment, normalize()), normalize()


def text_for_evaluation(text: tokenize) -> tokenize:
    """Returns the step that gives evaluation each example's first caption, and never drops it."""
    if not isinstance(text, tokenize):
        raise ValueError(f"text must be a step such as ip.tokenize(tokenizer, length=64), not {text!r}.")
    return dataclasses.replace(text, drop=0.0, captions="all" if text.captions == "all" else "first")


def resize_if_needed(
    shape: tuple[Any, ...], image_size: Size | None, *, crop: bool, antialias: bool | None
) -> Transform:
    """Returns a transform that brings images of `shape` to `image_size`.

    It stretches them, or with `crop` crops their centre to the new aspect ratio, which always antialiases.
    """
    if image_size is None and None in shape:
        raise ValueError("The photos differ in size. Give image_size, to resize them all to it.")
    if image_size is None or shape[:2] == height_and_width(image_size):
        return chain()
    return resize_to_fill(image_size) if crop else resize(image_size, antialias=antialias)
