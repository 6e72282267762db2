"""Encodes a data set's images once, and stores their latents for diffusion models to train on.

  python -m train.latents ~/photos latents/photos --size 256
  python -m train.latents imagenet2012 gs://bucket/latents --data-dir ~/data

Each split becomes the store OUT/SPLIT, which ip.load(OUT, SPLIT) opens and ip.sample_latents() samples.
If the command is stopped, run it again to continue. On several hosts, run the same command on each.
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
from train.errors import RunError, is_out_of_memory

_RECORD = ".latents.json"  # It says how the stores beside it were made, and from what.
_IMAGES_A_DEVICE = 8
_UNFINISHED = ["", ""]  # The record has this for a split that is being encoded.
_CTRL_C_EXIT_CODE = 130

_log = logging.getLogger("train.latents")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. A fault in the data or the arguments ends the process with its message."""
    args = _parser().parse_args(arguments)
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
        sys.exit(_CTRL_C_EXIT_CODE)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m train.latents", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", metavar="DATA", help="a data set's name, a folder, a file or a quoted pattern")
    add("out", metavar="OUT", help="a folder or bucket to write the stores to")
    add("--size", type=int, default=256, help="the side of the square that is encoded (default: %(default)s)")
    add(
        "--autoencoder",
        default=models.DEFAULT_AUTOENCODER,
        help="a Hugging Face repository, or a folder in diffusers' layout (default: %(default)s)",
    )
    add(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether to encode each mirror image too, which doubles the time and the size (default: yes)",
    )
    add("--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help="default: %(default)s")
    add("--split", help="the one split to encode (default: each split)")
    add("--batch-size", type=int, help=f"images over all devices (default: {_IMAGES_A_DEVICE} for each)")
    support.add_load_options(parser)
    add("--coordinator_address", help="process 0's HOST:PORT; not needed on Cloud TPU or Slurm")
    add("--num_processes", type=int, help="how many processes join the coordinator")
    add("--process_id", type=int, help="which process this is, from 0")
    return parser


def _cache_every_split(args: argparse.Namespace) -> None:
    with hosts.together():  # Every fault that can be found early is, before hours of encoding.
        out = support.as_path(args.out)
        if out == support.as_path(args.data):
            raise RunError(f"OUT is the data's own folder, {out}. Choose a new or an empty folder.")
        model = models.load_autoencoder(args.autoencoder)
        settings = _settings(args, model)
        sources = _load_splits(args, model)
    hosts.agree(settings)
    finished = hosts.from_first(lambda: _finished_splits(out, settings))
    hosts.from_first(lambda: _check_holds_no_other_data(out, finished, sources, is_whole=not args.split))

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
    """Returns all that decides the latents, apart from the images."""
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
    return [
        name
        for name, field in info.fields.items()
        if not field.follows_image
        if field.role
        or not (support.is_numeric(field.dtype) and support.looks_spatial(name, field.shape, shape))
    ]


def _digest_of_input(source: ip.Source, kept: Sequence[str]) -> str:
    """Hashes the examples, with the columns that are kept."""
    info = source.info
    described = source.digest, kept, info.pixel_range, info.group, info.roles, dict(info.label_names)
    text = json.dumps([*described, support.columns_digest(source, kept)], default=list)
    return hashlib.sha256(text.encode()).hexdigest()


def _finished_splits(out: support.AnyPath, settings: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the digests of the input and of the store, for each split that an earlier command began.

    Raises:
        RunError: They were made with other settings, so the splits would not match one another.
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
    out: support.AnyPath, recorded: Collection[str], splits: Collection[str], *, is_whole: bool
) -> None:
    """Refuses to replace a store that this command did not write, or to join another data set's splits."""
    for split in splits:
        if split not in recorded and support.read_file(out / split / "manifest.json"):
            raise RunError(
                f"{out / split} holds a store that this command did not write. Choose another folder, or "
                "delete that one."
            )
    if is_whole and (others := [split for split in recorded if split not in splits]):
        raise RunError(
            f"{out} holds latents of the split {others[0]!r}, which this data lacks, so they are of other "
            f"data. Choose another folder, or delete {out / others[0]}."
        )


def _is_current(out: support.AnyPath, split: str, digest: str, finished: dict[str, list[str]]) -> bool:
    """Returns whether a split's store is whole, and was made from the input that has this digest."""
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
            batch_size=_IMAGES_A_DEVICE * jax.device_count() if batch_size is None else batch_size,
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
