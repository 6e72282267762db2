"""The data sets that we know by name."""

from input_pipeline.datasets.named import cifar, idx, imagenet, pathfinder

_ARRAYS = (cifar.CIFAR10, cifar.CIFAR100, idx.MNIST, idx.FASHION_MNIST, *pathfinder.RELEASES)
KNOWN = {each.name: each for each in (*_ARRAYS, imagenet.ImageNet())}
NAMES = tuple(KNOWN)
