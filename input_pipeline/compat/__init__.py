"""Drop-in replacements for six input modules that JAX projects often copy.

Each module has the names, signatures and results of its original. Change the import, and the rest of your
program stays as it is.

**First delete or rename your own `input_pipeline.py`.** Python finds a file beside your script before an
installed package. The import then fails with
`No module named 'input_pipeline.compat'; 'input_pipeline' is not a package`.

| Your module has | Module | Recipe to move on to |
|---|---|---|
| `load_cifar10`, `load_cifar100` | `cifar` | `recipes.classification` |
| `get_cifar10_datasets` (Long Range Arena) | `lra` | `recipes.lra` |
| `get_data`, `DATASET_SPLITS` (Big Transfer) | `bit` | `recipes.transfer` |
| `create_split`, `make_denoising_dataset` | `diffusion` | `recipes.denoising` |
| `ColorMnistDataIterator` | `avae` | `recipes.color_mnist` |
| `create_split` (Flax's ImageNet example) | `flax_imagenet` | `recipes.classification` |

The recipes add what these interfaces cannot offer: exact resuming, exact evaluation, sharding, and no need
for TensorFlow.

**New keywords.** Every function that reads data by name also takes `data_dir`. Every function that is random
also takes `seed`, which is 0 by default. So two runs see the same batches, and so does a second iteration
over the same data set object. Only the noise of `make_denoising_dataset` is new in each iteration.

**Results.** Evaluation batches equal those of the originals: exactly for integers, and to within 1e-4 for
floats. JPEGs differ by about one level on average, because TensorFlow decodes them with a faster, less
accurate transform.

**TensorFlow.** The functions that return `tf.data` data sets need TensorFlow, which the extra `[tf]`
installs. Importing `lra`, `bit` or `flax_imagenet`, or making one of the data sets of `diffusion`, hides the
GPUs from TensorFlow, so that JAX can use their memory. The data sets call into Python, so they cannot be sent
to a `tf.data` service.
"""

__all__ = ["avae", "bit", "cifar", "diffusion", "flax_imagenet", "lra"]
