"""Reads which files are which split from a Hugging Face data set card, or from `save_to_disk`'s notes."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.base.packages import require
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.listing import Listing
from input_pipeline.datasets.split_words import named_splits
from input_pipeline.datasets.templates import any_of

_FRONT_MATTER = re.compile(rb"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_MOST_CARD_BYTES = 4 << 20


def is_saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def declared_splits(request: Request, files: Sequence[Path]) -> dict[str, list[Path]] | None:
    """Returns each split's files, if the folder declares them."""
    if not (listing := request.listing) or request.templates or request.split_patterns:
        return None
    splits = _saved(listing.root) if is_saved_to_disk(listing.root) else _in_card(listing, files)
    return {split: splits[name] for split, name in named_splits(splits).items()} or None


def _saved(root: Path) -> dict[str, list[Path]]:
    try:
        folders = {"train": root}
        if (root / "dataset_dict.json").is_file():
            folders = {x: root / x for x in json.loads((root / "dataset_dict.json").read_bytes())["splits"]}
        states = {name: json.loads((folder / "state.json").read_bytes()) for name, folder in folders.items()}
        return {
            k: [folders[k] / file["filename"] for file in state["_data_files"]] for k, state in states.items()
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{root} is not all that save_to_disk wrote ({error!r}). Save or copy it again."
        ) from None


def _in_card(listing: Listing, files: Sequence[Path]) -> dict[str, list[Path]]:
    paths = {file.relative_to(listing.root).as_posix(): file for file in files}
    tests = {split: any_of(texts) for split, texts in card_patterns(listing, paths).items()}
    return {split: [file for path, file in paths.items() if test(path)] for split, test in tests.items()}


def card_patterns(listing: Listing, files: Collection[str]) -> dict[str, list[str]]:
    """Returns each split's patterns from the `configs` of README.md, where they match any of `files`.

    Of several configs whose files are there, one must be the default.
    """
    front = _FRONT_MATTER.match(listing.start_of("README.md", _MOST_CARD_BYTES))
    if not front or b"configs:" not in front[1]:
        return {}
    yaml = require("yaml")
    try:
        configs = {x["config_name"]: x for x in yaml.safe_load(front[1]).get("configs") or ()}
        patterns = {name: _patterns(config) for name, config in configs.items()}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise DataError(
            f"The configs in {listing.root / 'README.md'} cannot be read ({error!r}). Fix them."
        ) from None
    found = {
        k: {x: texts for x, texts in own.items() if any(map(any_of(texts), files))}
        for k, own in patterns.items()
    }
    present = [name for name in found if found[name]]
    chosen = [name for name in present if configs[name].get("default") or name == "default"] or present
    if len(chosen) > 1:
        fixes = [(f"For {x}", {"files": [text for own in found[x].values() for text in own]}) for x in chosen]
        raise AmbiguityError(f"{listing.root} holds several configs: {', '.join(chosen)}.", *fixes[:8])
    return found[chosen[0]] if chosen else {}


def _patterns(config: Any) -> dict[str, list[str]]:
    """`data_files` may be a pattern, a list of them, or a list of splits that each have one or a list."""
    start, given = f"{config['data_dir']}/" if config.get("data_dir") else "", config.get("data_files") or []
    entries = given if isinstance(given, list) else [given]
    splits = dict[str, list[str]]()
    for entry in entries:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(split, []).extend(
            start + x for x in (paths if isinstance(paths, list) else [paths])
        )
    return splits
