"""What every recipe returns."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import Sharding

from input_pipeline.io.files import StrPath
from input_pipeline.loading.loader import EvalBatches, Loader, eval_batches
from input_pipeline.orders.order import Order
from input_pipeline.recipes.splits import Data, class_info, split_sources
from input_pipeline.schema import BYTES, Info, unknown_name
from input_pipeline.sources.classes import has_classes
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.color import Scaling, normalize
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.geometry import Size, height_and_width, resize, resize_to_fill
from input_pipeline.transforms.labels import as_class_numbers
from input_pipeline.transforms.state import are_alike
from input_pipeline.transforms.views import Views


class Recipe:
    """A task's data: `Recipe({"train": a, "test": b}, train_transform=..., eval_transform=...)`.

    Args:
        sources: A source for each split, "train" among them; or whatever `split_sources` takes.
        train_transform: For the training stream. Give both transforms or neither.
        eval_transform: For every evaluation pass.
        batch_size: Rows in a batch, over all devices.
        seed: Sets the training order and augmentation.
        data_dir: As for `load`, where `sources` is a name.
        sharding: As for `Loader`.
        order: As for `Loader`.
        info: In place of the train split's, with the classes of every split.

    Attributes:
        train: The training stream.
        info: What the source holds.
        eval_splits: The held-out splits, which `eval` takes along with "train".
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
        sharding: Sharding | None = None,
        order: Order | None = None,
        info: Info | None = None,
    ) -> None:
        if (train_transform is None) != (eval_transform is None):
            raise ValueError(
                "Give both train_transform and eval_transform, so that evaluation scales pixels as training "
                "does. chain() changes nothing."
            )
        train_transform, eval_transform = (x or chain() for x in (train_transform, eval_transform))
        if info is None or not isinstance(sources, Mapping):
            sources = split_sources(sources, data_dir=data_dir)
        if info is None:
            info = class_info(sources) if "label" in sources["train"].info.fields else sources["train"].info
        transform = _with_class_numbers(train_transform, sources["train"].info)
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
                transform=_with_class_numbers(eval_transform, source.info),
                sharding=sharding,
            )
            for split, source in sources.items()
        }

    def eval(self, split: str = "test") -> EvalBatches:
        """One exact pass over a split, without augmentation."""
        if split not in self._passes:
            raise unknown_name("split", split, self._passes)
        return self._passes[split]


def _with_class_numbers(transform: Transform, info: Info) -> Transform:
    """The step goes as late as it may, so that it keeps none from running on the host."""
    if not (has_classes(info) and (info.fields["label"].shape or info.fields["label"].dtype == bool)):
        return transform
    early = (step.changes_only_images or isinstance(step, map_numpy | Views) for step in transform.steps)
    count = [*early, False].index(False)
    return chain(*transform.steps[:count], as_class_numbers(), *transform.steps[count:])


def normalizing(augment: Transform) -> tuple[Transform, Transform]:
    """`augment` with pixels normalized once, and what evaluation needs to put them on that scale.

    A user's function may undo a `normalize` before it, so after one the recipe's own is added, and checked.
    """
    changing = (step for step in chain(augment).steps[::-1] if not step.keeps_range)
    if isinstance(last := next(changing, None), Scaling) and not are_alike(last.scaled(BYTES), BYTES):
        return augment, last
    return chain(augment, normalize()), normalize()


def sizing(shape: tuple[Any, ...], image_size: Size | None, crop: bool) -> Transform:
    """Brings images of `shape` to `image_size`: squashed, or with `crop` cut to its aspect."""
    if image_size is None and None in shape:
        raise ValueError("The photos differ in size. Give image_size, to resize them all to it.")
    if image_size is None or shape[:2] == height_and_width(image_size):
        return chain()
    return resize_to_fill(image_size) if crop else resize(image_size)
