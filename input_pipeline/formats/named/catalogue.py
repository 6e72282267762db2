"""Lists the data sets that `load` knows by name."""

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.named import cifar, idx, imagenet, pathfinder

_DATASETS = (
    cifar.CIFAR10,
    cifar.CIFAR100,
    idx.MNIST,
    idx.FASHION_MNIST,
    *pathfinder.RELEASES,
    *pathfinder.S5_RELEASES,
    imagenet.ImageNet(),
)
KNOWN = {dataset.name: dataset for dataset in _DATASETS}
NAMES = tuple(KNOWN)


def recognise(request: Request) -> Dataset | None:
    """Returns the data set with the requested name, or None for a path or an unknown name."""
    return None if request.path or request.address else KNOWN.get(request.name)
