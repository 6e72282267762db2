"""Compares the speed and the evaluation batches of the drop-in modules with plain TFDS code for the same job.

```sh
python -m benchmarks.compat TFDS
```

`TFDS` holds CIFAR-10 and MNIST. It covers `lra`, `bit`, `diffusion` and `avae`, at batch 128. The plain code
maps by element with autotuning, prefetches, and does not cache. Each rate is from one turn of two seconds, so
the ratios are rough. Evaluation batches are compared over the whole test split.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import tensorflow_datasets as tfds

from benchmarks.contenders.tf_usual import mixup, tf
from input_pipeline.compat import avae, bit, diffusion, lra

_BATCH_SIZE, _SECONDS = 128, 2.0


def _pairs(data_dir: str) -> dict[str, tuple[Any, Any]]:
    """Each case's data set of ours, and the plain one. Those named "test" must be equal."""

    def plain(name: str, split: str, element: Callable[..., Any], *, train: bool = False) -> Any:
        options = {
            "read_config": tfds.ReadConfig(try_autocache=False),
            "download": False,
            "as_supervised": True,
        }
        examples = tfds.load(name, split=split, data_dir=data_dir, **options)
        examples = examples.repeat().shuffle(10_000) if train else examples
        return examples.map(element, tf.data.AUTOTUNE).batch(_BATCH_SIZE, drop_remainder=True).prefetch(2)

    def tokens(image: Any, label: Any) -> Any:
        return {"inputs": tf.cast(tf.image.rgb_to_grayscale(image), np.int32), "targets": label}

    def squashed(image: Any, label: Any) -> Any:
        return {"image": (tf.image.resize(image, (128, 128)) - 127.5) / 127.5, "label": tf.one_hot(label, 10)}

    def cropped(image: Any, label: Any) -> Any:
        image = tf.image.random_flip_left_right(
            tf.image.random_crop(tf.image.resize(image, (160, 160)), (128, 128, 3))
        )
        return {"image": (image - 127.5) / 127.5, "label": tf.one_hot(label, 10)}

    def bit_data(mode: str, repeats: int | None) -> Any:
        return bit.get_data(
            "cifar10", mode, repeats, _BATCH_SIZE, 160, 128, 0.1, None, 0, None, None, data_dir=data_dir
        )

    lra_train, _, lra_test, *_ = lra.get_cifar10_datasets(1, _BATCH_SIZE, data_dir=data_dir)
    digits = diffusion.create_split("mnist", "test", batch_size=_BATCH_SIZE, data_dir=data_dir)
    return {
        "lra train": (lra_train, plain("cifar10", "train[:90%]", tokens, train=True)),
        "lra test": (lra_test, plain("cifar10", "test", tokens)),
        "bit train": (
            bit_data("train", None),
            plain("cifar10", "train[:98%]", cropped, train=True).map(mixup),
        ),
        "bit test": (bit_data("test", 1), plain("cifar10", "test", squashed)),
        "diffusion test": (digits.take(10_000 // _BATCH_SIZE), plain("mnist", "test", lambda *pair: pair)),
        "avae": (
            avae.ColorMnistDataIterator("train", _BATCH_SIZE, data_dir=data_dir),
            plain("mnist", "train", lambda image, label: (image / 255, label)),
        ),
    }


def _rate(data: Any) -> float:
    batches: Iterable[Any] = data.repeat().as_numpy_iterator() if isinstance(data, tf.data.Dataset) else data
    list(itertools.islice(batches, 5))
    end = time.perf_counter() + _SECONDS
    return (
        sum(1 for _ in itertools.takewhile(lambda _: time.perf_counter() < end, batches))
        * _BATCH_SIZE
        / _SECONDS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tfds_dir", help="holds CIFAR-10 and MNIST as TFDS folders")
    for name, (ours, plain) in _pairs(parser.parse_args().tfds_dir).items():
        line = f"{name}: {_rate(ours) / _rate(plain):.1f} times as fast"
        if name.endswith("test"):
            pairs = zip(ours.as_numpy_iterator(), plain.as_numpy_iterator(), strict=True)
            gaps = (jax.tree.map(lambda a, b: np.abs(a - b).max(), *pair) for pair in pairs)
            line += f", and differs by at most {max(jax.tree.leaves(list(gaps))):.1e}"
        print(line)


if __name__ == "__main__":
    main()
