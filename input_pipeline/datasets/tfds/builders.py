"""Having TFDS download and prepare a data set that is not on disk."""

import contextlib
import difflib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.datasets.download import download_folder
from input_pipeline.datasets.tfds.prepared import Name
from input_pipeline.datasets.tfds.records import image_field, tfds

_log = logging.getLogger(__name__)


def download_and_prepare(name: Name, data_dir: Path, our_names: Sequence[str]) -> Path:
    """Returns the prepared folder. `our_names` are offered too, where `name` is unknown."""
    with _without_googles_bucket():
        builder = _builder(name, download_folder(data_dir, "tfds"), our_names)
        image_field(builder.info)
        manual_dir = data_dir / "downloads/manual"
        by_hand = " ".join((builder.MANUAL_DOWNLOAD_INSTRUCTIONS or "").split())
        needs_hand = f"{name} needs a manual download, into {manual_dir}. TFDS says: {by_hand}"
        if by_hand and not any(manual_dir.glob("*")):
            raise DataError(needs_hand)
        _log.info("TFDS is downloading and preparing %s in %s", name, builder.data_path)
        config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
        try:
            builder.download_and_prepare(download_config=config)
        except Exception as error:  # a builder can raise anything
            advice = f"Mend that, or copy a prepared {name.dataset}/ folder into {buckets.shown(data_dir)}."
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            raise DataError(
                f"TFDS could not download and prepare {name}: {reason}. {needs_hand if by_hand else advice}"
            ) from error
    return Path(builder.data_path)


def _builder(name: Name, data_dir: Path, our_names: Sequence[str]) -> Any:
    # Asked for a name that it lacks, TFDS would search the network for a near match.
    known = tfds.list_builders(with_community_datasets=False)
    if name.dataset not in known:
        near = difflib.get_close_matches(name.dataset, {*our_names, *known}, n=1)
        others = f"Try {', '.join(our_names)}, or see the TFDS catalogue."
        guess = f"Did you mean {near[0]!r}?" if near else others
        raise ValueError(f"Unknown data set '{name}': it is no folder, and no name that TFDS knows. {guess}")
    kind = tfds.builder_cls(name.dataset)
    if name.config and name.config not in kind.builder_configs:
        raise unknown_name(
            f"config of {name.dataset}", name.config, list(kind.builder_configs)[:50] or ["none"]
        )
    try:
        return kind(data_dir=data_dir, config=name.config, version=name.version)
    except (ValueError, AssertionError, TypeError) as error:
        raise ValueError(f"TFDS has no {name}: {' '.join(str(error).split())[:400]}") from None


@contextlib.contextmanager
def _without_googles_bucket() -> Iterator[None]:
    """Merely making a builder asks that bucket for statistics, which takes minutes to fail offline."""
    switches = tfds.core.utils.gcs_utils
    before, switches._is_gcs_disabled = switches._is_gcs_disabled, True
    try:
        yield
    finally:
        switches._is_gcs_disabled = before
