"""What every recipe returns, and how a recipe finds its splits."""

import dataclasses
from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.datasets import load
from input_pipeline.errors import unknown_name
from input_pipeline.folders import StrPath
from input_pipeline.loader import EvalBatches, Loader, eval_batches
from input_pipeline.source import Info, Source
from input_pipeline.transforms.base import Transform

Data = str | Source | Mapping[str, Source]

# Validation examples are never trained on.
STANDARD_SPLITS = {"train": "train[:90%]", "validation": "train[90%:]", "test": "test"}
THREE_WAY_SLICES = {"train": "[:80%]", "validation": "[80%:90%]", "test": "[90%:]"}


class Recipe:
    """A task's data.

    Attributes:
        train: The training stream.
        info: What the source holds.
        eval_splits: The held-out splits, which `eval` takes along with "train".
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        *,
        info: Info,
        train_transform: Transform,
        eval_transform: Transform,
        batch_size: int,
        seed: int,
        sharding: Sharding | None,
    ) -> None:
        self.train = Loader(
            sources["train"], batch_size, seed=seed, transform=train_transform, sharding=sharding
        )
        self.info = info
        self.eval_splits = tuple(split for split in sources if split != "train")
        # Evaluation keeps one seed, so runs with different seeds are scored on the same noise.
        self._passes = {
            split: eval_batches(source, batch_size, transform=eval_transform, sharding=sharding)
            for split, source in sources.items()
        }

    def eval(self, split: str = "test") -> EvalBatches:
        """One exact pass over a split, without augmentation."""
        if split not in self._passes:
            raise unknown_name("split", split, self._passes)
        return self._passes[split]


def split_sources(
    data: Data, data_dir: StrPath | None, splits: Mapping[str, str] | None = None
) -> dict[str, Source]:
    """Resolves a recipe's first argument: a name, one source to divide, or a source for each split."""
    if isinstance(data, Source):
        sources = {split: data.select(part) for split, part in (splits or THREE_WAY_SLICES).items()}
    elif isinstance(data, Mapping):
        sources = dict(data)
    else:
        sources = {k: load(data, part, data_dir=data_dir) for k, part in (splits or STANDARD_SPLITS).items()}
    if "train" not in sources or not all(isinstance(source, Source) for source in sources.values()):
        raise ValueError("Give a source for each split, 'train' among them: {'train': ..., 'test': ...}.")
    return sources


def image_shape(sources: Mapping[str, Source]) -> tuple[int, ...]:
    fields = sources["train"].info.fields
    if "image" not in fields:
        raise ValueError(f"This recipe needs the field 'image', but the source has {', '.join(fields)}.")
    return fields["image"].shape


def class_info(sources: Mapping[str, Source]) -> Info:
    """The train split's info, with the classes counted from the labels where it does not say."""
    info = sources["train"].info
    if info.num_classes is not None:
        return info
    labels = [source.column("label") for source in sources.values()]
    count = labels[0].shape[1] if labels[0].ndim == 2 else max(int(each.max()) for each in labels) + 1
    return dataclasses.replace(info, num_classes=count)
