"""What every recipe returns."""

from collections.abc import Mapping

from jax.sharding import Sharding

from input_pipeline.base.errors import unknown_name
from input_pipeline.base.schema import Info
from input_pipeline.loading.loader import EvalBatches, Loader, eval_batches
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform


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
