"""Compares diffusion's train step on cached latents with one that encodes its images in each step.

```sh
python -m train.latents EMOJI latents --size 64 --label ""
python -m benchmarks.latent_training EMOJI latents --label ""
```

Both sides train `configs/diffusion.py` with a small U-Net, and each includes its own input pipeline. The side
without a cache flips the pixels, so it encodes each image once in a step. The published figures used 3,812
emoji pictures of 64 pixels. Caching them and their mirror images took 636 seconds on two shared cores of an
Intel Xeon. An image of 256 pixels is about 16 times the work, so use an accelerator for a large data set.

These commands give the published Fréchet distances, which are to decoded held-out latents at 224 pixels:

```sh
python -m train.main --config=configs/diffusion.py --config.dataset=latents --config.flip=True \\
    --config.unet.patch=1 --config.unet.widths='(64,128)' --workdir=runs/latents
python -m train.main --workdir=runs/latents --mode=eval
```
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

import input_pipeline as ip
from input_pipeline.support import adm_crop
from train import cpu, hosts, models, shipped_config
from train.learner import Learner
from train.run import open_task

_ROUNDS, _SECONDS_PER_ROUND = 3, 4.0


@jax.jit
def _sampled(autoencoder: Any, images: jax.Array, number: int) -> jax.Array:
    mean, std = autoencoder.encode(images)
    noise = jax.random.normal(jax.random.key(number), mean.shape)
    return (mean + std * noise - autoencoder.shift) * autoencoder.scale


def _encoded(raw_batches: Iterator[Any], pixels: ip.Loader, autoencoder: Any) -> Iterator[Any]:
    """Yields the cached pipeline's batches, with freshly encoded latents in place of the stored ones."""
    for number, ((raw, draws), batch) in enumerate(zip(raw_batches, pixels, strict=True)):
        latents = jax.device_put(_sampled(autoencoder, batch["image"], number), raw["image"].sharding)
        yield raw | {"image": latents}, draws


def _steps_per_second(take_step: Callable[[], Any]) -> float:
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _SECONDS_PER_ROUND:
        jax.block_until_ready(take_step())
        count += 1
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", help="anything that ip.load takes")
    parser.add_argument("latents", help="their cache, with the mirror images")
    parser.add_argument("--label", help="as for ip.load")
    args = parser.parse_args()
    cpu.tune()
    config = shipped_config("diffusion")
    config.update(dataset=args.latents, flip=True)
    config.unet.update(widths=(64, 128), patch=1)
    task = open_task(config)
    learner, stop_flags = Learner(task), hosts.StopRequests().stop_flags()
    state = learner.initial_state()

    transform = ip.chain(adm_crop(task.image_shape[0]), ip.random_flip(), ip.normalize())
    pixels = ip.Loader(
        ip.load(args.images, "train", label=args.label), config.batch_size, transform=transform
    )
    autoencoder = models.load_autoencoder(task.spec["autoencoder"])
    streams = {
        "cached": task.data.train.iterate(raw=True),
        "encoded in each step": _encoded(task.data.train.iterate(raw=True), pixels, autoencoder),
    }

    def step_on(batches: Iterator[Any]) -> Any:
        nonlocal state
        state, output = learner.train_step(state, *next(batches), stop_flags)
        return output

    rates: dict[str, list[float]] = {name: [] for name in streams}
    for batches in streams.values():
        jax.block_until_ready(step_on(batches))  # This compiles.
    for _ in range(_ROUNDS):
        for name, batches in streams.items():
            rates[name].append(_steps_per_second(functools.partial(step_on, batches)))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, rate in medians.items():
        print(f"{name}: {rate:.2f} steps/s at a batch of {config.batch_size}")
    print(f"Cached latents are {medians['cached'] / medians['encoded in each step']:.1f}x as fast.")


if __name__ == "__main__":
    main()
