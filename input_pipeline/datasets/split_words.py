"""Telling a split from the name of a folder, a file or an array."""

import collections
import re
from collections.abc import Collection, Iterable
from pathlib import Path

_STANDARD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MEANINGS = _STANDARD | dict.fromkeys(["eval", "evaluation", "dev"], "validation")
_WORD = re.compile(
    rf"(?:(?<![a-z])|(?<=^[xy]))({'|'.join(_MEANINGS)})(?=(?:set|data|images?|labels?)?(?![a-z]))"
)
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


def standard_split(name: str) -> str:
    return _STANDARD.get(name.lower(), name)


def is_split(name: str) -> bool:
    return name.lower() in _STANDARD


def around_split(name: str) -> tuple[str, str | None, str]:
    """What comes before the last word that names a split, that word, and the rest; in small letters."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    last = collections.deque(_WORD.finditer(text), 1)
    return (text[: last[0].start()], last[0][0], text[last[0].end() :]) if last else (text, None, "")


def split_in(name: str) -> str | None:
    """The split that a name such as "seg_train" or "ValidSet" speaks of."""
    return _MEANINGS.get(around_split(name)[1] or "")


def are_splits(values: Collection[str]) -> bool:
    """Of a column: "coco_train" and "laion" only say where its rows come from."""
    return any(map(is_split, values)) or (bool(values) and all(map(split_in, values)))


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """Each name by its split. Of several that speak of one split, the plainest gets it, if any is."""
    meanings = {name: split_in(name) for name in names}
    splits = {}
    for name, split in meanings.items():
        rivals = [each for each in meanings if meanings[each] == split]
        plainest = [each for each in rivals if each.lower() == split] or list(filter(is_split, rivals))
        splits[split if split and (plainest or rivals) == [name] else spelt(name)] = name
    return splits


def spelt(name: str) -> str:
    """As a split string can hold it."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def files_by_split(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """By a file's name, else by a folder's below `root`. With no sign of a split, all are "train"."""
    groups, files = collections.defaultdict(list), list(files)
    for file in files:
        stem, hub = file.name.partition(".")[0], _HUB_SHARD.fullmatch(file.name)
        words = (around_split(name)[1] for name in reversed(file.relative_to(root).parts))
        word = hub[1] if hub and split_in(hub[1]) else next(filter(None, words), None)
        groups[word or (hub[1] if hub else stem.rstrip("0123456789-_") or "other")].append(file)
    splits = {split: groups[name] for split, name in named_splits(groups).items()}
    others = [name for name in groups if not split_in(name)]
    if len(others) == len(groups):
        return {"train": files}
    if "train" not in splits and len(others) == 1:  # as in data.parquet beside test.parquet
        splits["train"] = splits.pop(spelt(others[0]))
    return splits
