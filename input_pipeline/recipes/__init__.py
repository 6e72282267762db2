"""A recipe makes a whole pipeline in one call: a training loader, and an evaluation pass for each split.

```python
import input_pipeline as ip

data = ip.recipes.classification("cifar10", batch_size=256, seed=0)
batch = data.train[0]
for batch in data.eval("test"):
    print(batch["mask"].sum(), "examples of", data.info.class_names)
```

Each recipe function returns a `Recipe`. To make your own, construct a `Recipe` from your sources and two
transforms.

**Common arguments.** The first argument is the data: the name of a data set, a path, one source, or a dict
with a source for each split. To pass other arguments of `load`, such as `label` or `cache_limit`, call
`split_sources` first and give its result to the recipe. Every recipe also takes `batch_size`, `seed`,
`data_dir`, `sharding` and `order`. The random draws in evaluation do not depend on `seed`, so runs with
different seeds are scored on the same batches.

**Normalization.** Most recipes scale images to the range -1 to 1. If your `augment` contains a `normalize`,
that one replaces the recipe's, in evaluation too. The exception is a `normalize` that is followed by a
function of yours, which may have undone it.

**Resizing.** By default, a recipe antialiases when it shrinks an image, in both training and evaluation. With
`antialias=False`, it samples as `tf.image.resize` does by default. That is a little faster, but can erase
thin lines. It gives the same steps as release 0.2, and the same pixels to within one level. The steps in your
own `augment` keep their own settings. These resizes always antialias:

- evaluation in `classification`, and `plain` in `contrastive`;
- `segmentation`, when `short_side` takes effect;
- any resize with `crop=True` or `method="bicubic"`, which includes that of `siglip`.

**Fields that look spatial.** A recipe that crops, flips or resizes raises `ValueError` if the data has a
field such as `bbox` or `xmin` with no role, because that field would no longer match its image. To make the
field follow the image, load it as boxes. If you do not need that, pass `roles={"bbox": "tensor"}`. The
built-in tasks of `train` never read such fields, and declare them for you.
"""

from input_pipeline.recipes.base import Recipe
from input_pipeline.recipes.bit import transfer, transfer_splits
from input_pipeline.recipes.generative import color_mnist, denoising, latent_diffusion
from input_pipeline.recipes.image_classification import classification
from input_pipeline.recipes.image_segmentation import segmentation
from input_pipeline.recipes.image_text import siglip
from input_pipeline.recipes.object_detection import detection
from input_pipeline.recipes.sequences import lra
from input_pipeline.recipes.simclr import contrastive
from input_pipeline.recipes.splits import split_sources
from input_pipeline.transforms.noise import noise_schedule
from input_pipeline.transforms.tokenizers import siglip_tokenizer, word_tokenizer

__all__ = [
    "Recipe",
    "classification",
    "color_mnist",
    "contrastive",
    "denoising",
    "detection",
    "latent_diffusion",
    "lra",
    "noise_schedule",
    "segmentation",
    "siglip",
    "siglip_tokenizer",
    "split_sources",
    "transfer",
    "transfer_splits",
    "word_tokenizer",
]
