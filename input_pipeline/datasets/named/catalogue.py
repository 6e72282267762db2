"""The data sets that we know by name."""

from input_pipeline.datasets.named import cifar, idx, imagenet, pathfinder

KNOWN = {
    each.name: each
    for each in (
        cifar.CIFAR10,
        cifar.CIFAR100,
        idx.MNIST,
        idx.FASHION_MNIST,
        *pathfinder.RELEASES,
        imagenet.ImageNet(),
    )
}
NAMES = tuple(KNOWN)
