"""The data sets that we know by name."""

from input_pipeline.datasets.named import cifar, idx, imagenet, pathfinder, pathfinder_s5

_ARRAYS = (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *pathfinder.RELEASES)
KNOWN = {each.name: each for each in (*_ARRAYS, *pathfinder_s5.SPLITS, imagenet.ImageNet())}
NAMES = tuple(KNOWN)
