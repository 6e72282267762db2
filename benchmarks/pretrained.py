"""Scores a pretrained ResNet on ImageNet photos through the evaluation pipeline.

```sh
python -m benchmarks.pretrained --data-dir DATA --split train --depth 18
```

It checks that the weights load correctly and that the preprocessing suits them. The published figures used
147 training photos, which the weights have seen, so they are not validation accuracies.
"""

import argparse

import jax
from flax import nnx

import input_pipeline as ip
from train import models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", help="holds ImageNet, or a part of it")
    parser.add_argument("--split", default="validation")
    parser.add_argument("--depth", type=int, choices=[18, 50], default=18)
    args = parser.parse_args()
    model = nnx.eval_shape(lambda: models.ResNet((224, 224, 3), 1000, depth=args.depth, rngs=nnx.Rngs(0)))
    models.load_pretrained(model, f"timm/resnet{args.depth}.a1_in1k")
    model.eval()
    source = ip.load("imagenet2012", args.split, data_dir=args.data_dir)
    framing = ip.chain(ip.resize(short_side=256, antialias=True), ip.center_crop(224))
    transform = ip.chain(framing, ip.normalize(mean=models.IMAGENET_MEAN, std=models.IMAGENET_STD))
    count = jax.jit(
        lambda net, batch: ((net(batch["image"]).argmax(-1) == batch["label"]) & batch["mask"]).sum()
    )
    right = sum(int(count(model, batch)) for batch in ip.eval_batches(source, 32, transform=transform))
    print(f"ResNet-{args.depth}: {right:,} of {len(source):,} right ({right / len(source):.1%})")


if __name__ == "__main__":
    main()
