"""Encodes a data set's images with an autoencoder, and stores the latents for diffusion models to train on.

```sh
python -m train.latents ~/photos latents/photos --size 256
python -m train.latents imagenet2012 gs://bucket/latents --data-dir ~/data
```

Each split of `DATA` becomes the store `OUT/SPLIT`. Open it with `ip.load(OUT, SPLIT)` and draw samples with
`ip.sample_latents()`, or pass `OUT` as the `dataset` of the `diffusion` config. Encoding is expensive, so use
an accelerator for a large data set. With several hosts, run the same command on each.

**The crop.** Images get the centre crop of ADM, which DiT and its successors also use. An image is halved
while its short side is at least twice `--size`. It is then resized bicubically to a short side of `--size`,
and its centre is cropped. This transform is `ip.support.adm_crop(size)`. Gray images are repeated over three
channels. As elsewhere in the library, EXIF orientation is applied, and transparent images are composited over
white.

**The store.** It has these fields:

- `latent_mean` and `latent_std` are the unscaled mean and standard deviation of the latent. Each has the
  shape `(2, h, w, c)`, with the mirror image second, or `(1, h, w, c)` with `--no-mirror`.
- `autoencoder` is the autoencoder's name on the Hugging Face hub, or the absolute path of its folder.
- The source's other fields are copied, including labels with their class names, captions and groups.

Label maps, paired images, boxes and keypoints are left out, because they would not match the crop. To keep a
column that only looks like one of those, give it the role `tensor`. The store keeps no file paths. For that
reason, data with only a train split is rejected if its folders look like groups, such as `patient_07/`, as it
is by a recipe.

**Precision.** The default `--dtype` is `float32`, because Stable Diffusion's standard deviations are tiny
compared with its means. Rounding a mean to 16 bits can move it by more than the noise that is sampled around
it. A 256-pixel image and its mirror image take 64 KiB in `float32`. If size matters, choose `float16`, which
rounds the means less than `bfloat16` does.

**Resuming.** If the command is interrupted, run it again. It skips the finished splits, and continues the
next one from its last complete shard, provided that `--batch-size` is the same. A split is encoded again if
its images, labels or captions have changed.

`OUT/.latents.json` records how the stores were made, so that the splits in `OUT` always match. Once a split
is finished, another size, dtype, autoencoder or `--mirror` setting is rejected. So is an `OUT` that holds
splits which `DATA` lacks, or a store that this command did not write.
"""

import argparse
import functools
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import input_pipeline as ip
from input_pipeline import support
from train import cluster, cpu, hosts, models
from train.config import as_plain_text
from train.errors import RunError, is_out_of_memory

_RECORD = ".latents.json"  # It says how the stores beside it were made, and from what.
_IMAGES_PER_DEVICE = 8
_UNFINISHED = ["", ""]  # The record has this for a split that is being encoded.

_log = logging.getLogger("train.latents")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. An error in the data or the arguments ends the process with its message."""
    args = create_parser().parse_args(arguments)
    try:
        cluster.join(args.coordinator_address, args.num_processes, args.process_id)
        _cache_every_split(args)
    except (ip.DataError, RunError, ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, support.AmbiguityError):
            message = f"DataError: {error.written(support.as_flags)}"
        elif is_out_of_memory(error):
            message += "\nLower --batch-size."
        if hosts.all_have_failed():
            sys.exit(message)
        print(message, file=sys.stderr, flush=True)
        os._exit(1)  # On a normal exit, JAX would wait for the other processes and then abort.
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.", file=sys.stderr)
        sys.exit(hosts.CTRL_C_EXIT_CODE)


def create_parser() -> argparse.ArgumentParser:
    """Returns the parser of the command's arguments."""
    parser = argparse.ArgumentParser(
        "python -m train.latents",
        description=as_plain_text(__doc__),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        help="Anything that `ip.load` reads: the name of a data set, a folder, a file or a quoted pattern.",
    )
    add("out", metavar="OUT", help="The folder or bucket address to write the stores to.")
    add(
        "--size",
        type=int,
        default=256,
        help="The side of the square crop that is encoded. It must be a multiple of the autoencoder's "
        "downsampling factor, which is 8 for Stable Diffusion's. The default is %(default)s.",
    )
    add(
        "--autoencoder",
        default=models.DEFAULT_AUTOENCODER,
        help="A name on the Hugging Face hub, or a folder in the layout of `diffusers`. The default is "
        "`%(default)s`.",
    )
    add(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Whether to encode each image's mirror image too, which is the default. `--no-mirror` halves "
        "the time and the size, but training then has no flips.",
    )
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        default="float32",
        help="The dtype of the stored latents. The default is `%(default)s`.",
    )
    add("--split", help="The name of one split to encode, without a slice. The default is every split.")
    add(
        "--batch-size",
        type=int,
        help="The number of images per step, over all devices. Their mirror images are encoded in the same "
        f"step. The default is {_IMAGES_PER_DEVICE} per device.",
    )
    support.add_load_options(parser)
    add("--coordinator_address", help=cluster.FLAG_HELP["coordinator_address"])
    add("--num_processes", type=int, help=cluster.FLAG_HELP["num_processes"])
    add("--process_id", type=int, help=cluster.FLAG_HELP["process_id"])
    return parser


def _cache_every_split(args: argparse.Namespace) -> None:
    with hosts.together():  # Check as much as possible before the hours of encoding.
        out = support.as_path(args.out)
        if out == support.as_path(args.data):
            raise RunError(f"OUT is the data's own folder, {out}. Choose a new or an empty folder.")
        model = models.load_autoencoder(args.autoencoder)
        settings = _settings(args, model)
        sources = _load_splits(args, model)
    hosts.agree(settings)
    finished = hosts.from_first(lambda: _finished_splits(out, settings))
    hosts.from_first(
        lambda: _check_holds_no_other_data(out, finished, sources, has_all_splits=not args.split)
    )

    def record(split: str, digests: list[str]) -> None:
        finished[split] = digests
        text = json.dumps({"settings": settings, "splits": finished}, indent=2)
        hosts.from_first(functools.partial(support.write_file, out / _RECORD, text.encode()))

    model = jax.device_put(model, hosts.replicated())
    for split, source in sources.items():
        kept = _fields_to_keep(source.info)
        digest = _digest_of_input(source, kept)
        if not hosts.from_first(functools.partial(_is_current, out, split, digest, finished)):
            _log_on_first("Encoding the %s images of %s.", f"{len(source):,}", split)
            if dropped := [name for name in source.info.fields if name not in ("image", *kept)]:
                _log_on_first("Left out, as they would not match the crop: %s.", ", ".join(dropped))
            record(split, finished.get(split, _UNFINISHED))
            store = _encode_split(source, kept, out / split, model, settings, args.batch_size)
            record(split, [digest, store.digest])
        if hosts.is_first():
            print(f"{source.info.name} {split}: the latents of {len(source):,} images are in {out / split}")


def _log_on_first(message: str, *values: object) -> None:
    if hosts.is_first():
        _log.info(message, *values)


def _settings(args: argparse.Namespace, model: models.Autoencoder) -> dict[str, Any]:
    """Returns everything that determines the latents, apart from the images."""
    if args.size < 1 or args.size % model.factor:
        raise RunError(
            f"--size must be a positive multiple of {model.factor}, by which the autoencoder shrinks each "
            f"side, not {args.size}."
        )
    weights = hashlib.sha256()
    for array in jax.tree.leaves(model):
        weights.update(np.ascontiguousarray(array).data)
    folder = Path(args.autoencoder).expanduser()
    return {
        "autoencoder": str(folder.resolve()) if folder.exists() else args.autoencoder,
        "weights": weights.hexdigest(),
        "size": args.size,
        "mirror": args.mirror,
        "dtype": args.dtype,
    }


def _load_splits(args: argparse.Namespace, model: models.Autoencoder) -> dict[str, ip.Source]:
    if args.split and (args.split == "all" or not re.fullmatch(r"[\w-]+", args.split)):
        raise RunError("--split takes a whole split. Name one, or none for each; slice it when you load it.")
    dataset = support.OpenDataset(
        args.data, [args.split or ""], **{"box_format": "", **support.load_options(args)}
    )
    sources = {split: dataset.load(split) for split in ([args.split] if args.split else dataset.splits)}
    if list(dataset.splits) == ["train"] and "train" in sources and sources["train"].info.group is None:
        dataset.check_no_groups()  # Training will hold out a split, and the cache keeps no paths.
    for split, source in sources.items():
        fields = source.info.fields
        if "image" not in fields:
            raise RunError(
                f"The {split} split of {args.data} has no images to encode, only {', '.join(fields)}. If a "
                "column holds them, name it with --image."
            )
        channels = fields["image"].in_batch("image").shape[2]
        if channels not in (1, model.channels):
            raise RunError(
                f"The images of {args.data} have {channels} channels, but the autoencoder takes "
                f"{model.channels}, or gray images. Convert them first."
            )
    return sources


def _fields_to_keep(info: ip.Info) -> list[str]:
    """Returns the fields that do not describe places in the image, and so stay true after the crop."""
    shape = info.fields["image"].shape
    kept = []
    for name, field in info.fields.items():
        is_undeclared_array = not field.role and support.is_numeric(field.dtype)
        if field.follows_image or (is_undeclared_array and support.looks_spatial(name, field.shape, shape)):
            continue
        kept.append(name)
    return kept


def _digest_of_input(source: ip.Source, kept: Sequence[str]) -> str:
    """Hashes the examples, with the columns that are kept."""
    info = source.info
    described = source.digest, kept, info.pixel_range, info.group, info.roles, dict(info.label_names)
    text = json.dumps([*described, support.columns_digest(source, kept)], default=list)
    return hashlib.sha256(text.encode()).hexdigest()


def _finished_splits(out: support.AnyPath, settings: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the digests of the input and of the store, for each split that an earlier command began.

    Raises:
        RunError: If they were made with other settings, so the splits would not match one another.
    """
    try:
        record = json.loads(support.read_file(out / _RECORD) or '{"settings": {}, "splits": {}}')
        earlier, splits = dict(record["settings"]), dict(record["splits"])
    except (ValueError, LookupError, TypeError):
        raise RunError(
            f"{out / _RECORD} is damaged. Delete it and the splits' folders beside it to encode every split "
            "again, or choose another folder."
        ) from None
    finished = {split: splits[split] for split in support.names_in(out) if split in splits}
    # The autoencoder's folder may have moved. The hash of its weights says whether it is the same.
    differing = [name for name in settings if name != "autoencoder" and earlier.get(name) != settings[name]]
    if differing and any(digests != _UNFINISHED for digests in finished.values()):
        name = differing[0]
        raise RunError(
            f"{out} holds latents that were made with {name}={earlier.get(name)}, not {settings[name]}. "
            "Choose another folder, or delete this one."
        )
    return finished


def _check_holds_no_other_data(
    out: support.AnyPath, recorded: Collection[str], splits: Collection[str], *, has_all_splits: bool
) -> None:
    """Refuses to replace a store that this command did not write, or to join another data set's splits."""
    for split in splits:
        if split not in recorded and support.read_file(out / split / "manifest.json"):
            raise RunError(
                f"{out / split} holds a store that this command did not write. Choose another folder, or "
                "delete that one."
            )
    if has_all_splits and (others := [split for split in recorded if split not in splits]):
        raise RunError(
            f"{out} holds latents of the split {others[0]!r}, which this data lacks, so they are of other "
            f"data. Choose another folder, or delete {out / others[0]}."
        )


def _is_current(out: support.AnyPath, split: str, digest: str, finished: dict[str, list[str]]) -> bool:
    """Returns whether a split's store is complete, and was made from the input that has this digest."""
    if split not in finished or finished[split][0] != digest:
        return False
    try:
        # With a limit, a bucket's store is opened where it is, and not copied.
        limit = None if isinstance(out, Path) else 0
        return ip.load(out / split, cache_limit=limit).digest == finished[split][1]
    except ip.DataError:
        return False


def _encode_split(
    source: ip.Source,
    kept: Sequence[str],
    folder: support.AnyPath,
    model: models.Autoencoder,
    settings: dict[str, Any],
    batch_size: int | None,
) -> ip.Source:
    names = np.broadcast_to(np.array(settings["autoencoder"]), len(source))
    return (
        support.declare_tensors(source)
        .with_columns(autoencoder=names)
        .map(
            functools.partial(_moments, model, mirror=settings["mirror"], dtype=settings["dtype"]),
            folder,
            transform=ip.chain(support.adm_crop(settings["size"]), ip.normalize()),
            batch_size=_IMAGES_PER_DEVICE * jax.device_count() if batch_size is None else batch_size,
            keep=dict.fromkeys([*kept, "autoencoder"]),
            sharding=hosts.by_rows(),
        )
    )


@functools.partial(jax.jit, static_argnames=("mirror", "dtype"))
def _moments(model: models.Autoencoder, batch: Any, *, mirror: bool, dtype: str) -> dict[str, jax.Array]:
    images = jnp.broadcast_to(batch["image"], (*batch["image"].shape[:3], model.channels))
    sides = jnp.stack([images, images[:, :, ::-1]] if mirror else [images], axis=1)
    moments = model.encode(sides.reshape(-1, *images.shape[1:]))
    mean, std = (each.reshape(*sides.shape[:2], *each.shape[1:]).astype(dtype) for each in moments)
    return {support.LATENT_MEAN: mean, support.LATENT_STD: std}


if __name__ == "__main__":
    cpu.tune()
    for logger in map(logging.getLogger, ("train", "input_pipeline")):
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    main()
