"""A data set that we know, by its name."""

from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.named import cifar, idx, imagenet, pathfinder
from input_pipeline.formats.named import pathfinder as pathfinder_s5

# The data sets that we know by name.


_ARRAYS = (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *pathfinder.RELEASES)
KNOWN = {each.name: each for each in (*_ARRAYS, *pathfinder_s5.SPLITS, imagenet.ImageNet())}
NAMES = tuple(KNOWN)


# A data set that we know, by its name.


def recognise(request: Request) -> Dataset | None:
    return None if request.path else KNOWN.get(request.name)
