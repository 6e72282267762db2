"""`load` knows these data sets by name.

| Name | Splits | Downloaded automatically |
|---|---|---|
| `cifar10`, `cifar100` | `train`, `test` | Yes |
| `mnist`, `fashion_mnist` | `train`, `test` | Yes |
| `imagenet2012` | `train`, `validation` | No |
| `pathfinder32`, `pathfinder64`, `pathfinder128`, `pathfinder256` | `easy`, `intermediate`, `hard` | No |
| `pathfinder32_s5` and so on | `train`, `validation`, `test` | No |

The examples are in the same order as in TFDS. `cifar100` has the fields `label`, for its 100 classes, and
`coarse_label`.

**Files that you already have** are found in `data_dir`, and the network is then not used. They are checked by
their structure, not by a checksum. Once a split has been prepared, you can delete them.

- CIFAR can be the binary or the Python version, packed or unpacked, including where torchvision or Keras put
  it.
- MNIST and Fashion-MNIST are IDX files, gzipped or not. Their file names are the same, so they are told apart
  by their folder's name, or else by their fraction of blank pixels.
- ImageNet can be the two official tar files or unpacked folders, including the copies from Kaggle and Hugging
  Face. The images need not be in class folders. Its labels are read from files of the `tensorflow-datasets`
  package, which must be installed.
- A prepared TFDS copy of any of these, except the `_s5` splits, gives the same source.

ImageNet's EXIF tags are ignored by default, as in published results. If one of its JPEGs is cut off, the
missing part is gray.

**Credits.** CIFAR is by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton. MNIST is by Yann LeCun, Corinna
Cortes and Christopher Burges. Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf. ImageNet is by
Deng, Dong, Socher, Li, Li and Fei-Fei. Pathfinder is by Drew Linsley and Junkyung Kim.
"""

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
"""The names of the built-in data sets, such as `"cifar10"`."""


def recognise(request: Request) -> Dataset | None:
    """Returns the data set with the requested name, or None for a path or an unknown name."""
    return None if request.path or request.address else KNOWN.get(request.name)
