"""A data set that we know, by its name."""

from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.named.catalogue import KNOWN


def recognise(request: Request) -> Dataset | None:
    return None if request.path else KNOWN.get(request.name)
