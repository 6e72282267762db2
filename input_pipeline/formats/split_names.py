"""Tells a split from the name of a folder, a file or an array."""

import collections
import re
from collections.abc import Collection, Iterable
from pathlib import Path

UNASSIGNED = "unassigned"  # the split of the rows or files that are given none

STANDARD_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MEANINGS = STANDARD_SPLITS | dict.fromkeys(["eval", "evaluation", "dev"], "validation")
_MEANINGS |= dict.fromkeys(["holdout", "heldout", "hold_out", "held_out"], "test")
_WORD = re.compile(
    rf"(?:(?<![a-z])|(?<=^[xy]))({'|'.join(_MEANINGS)})(?=(?:set|data|images?|labels?)?(?![a-z]))"
)
_FILLER = re.compile(r"([\W_\d]|data|set|split|images?|imgs?|photos?|files|public|private)*")
HUB_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5}).*")


def standard_split(name: str) -> str:
    return STANDARD_SPLITS.get(name.lower(), name)


def is_split(name: str) -> bool:
    return name.lower() in STANDARD_SPLITS


def around_split(name: str) -> tuple[str, str | None, str]:
    """Returns what comes before the last word that names a split, that word, and the rest, in lower case."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    last = collections.deque(_WORD.finditer(text), 1)
    return (text[: last[0].start()], last[0][0], text[last[0].end() :]) if last else (text, None, "")


def split_in(name: str) -> str | None:
    """Returns the split whose name is contained in one such as "seg_train" or "ValidSet"."""
    return _MEANINGS.get(around_split(name)[1] or "")


def among_siblings(names: Collection[str]) -> list[str]:
    """Returns those of the names of some folders, or of a column's values, that can only be splits.

    "training_set" is one. "train_station" is not, unless it has a sibling such as "test_station".
    """
    parts = {name: around_split(name) for name in names if split_in(name)}
    meanings = collections.defaultdict(set)
    for before, word, after in parts.values():
        meanings[before, after].add(_MEANINGS[str(word)])
    return [
        name
        for name, (before, _, after) in parts.items()
        if len(meanings[before, after]) > 1 or _FILLER.fullmatch(before + after)
    ]


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """Returns each name by its split. Of several names for one split, the plainest gets it, if any is."""
    meanings = {name: split_in(name) for name in names}
    splits = {}
    for name, split in meanings.items():
        rivals = [each for each in meanings if meanings[each] == split] if split else []
        plainest = [each for each in rivals if each.lower() == split] or list(filter(is_split, rivals))
        own = split if split and (plainest or rivals) == [name] else spelt(name)
        while own in splits:
            own += "_"
        splits[own] = name
    return splits


def spelt(name: str) -> str:
    """Returns the name as a split string can hold it."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def files_by_split(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Groups files by a split in their names, or else in a folder's below `root`.

    The Hugging Face hub's NAME-00000-of-00002 and CONFIG/NAME/0000 may have any name. Where nothing else
    shows a split, all are "train".
    """
    groups, files, declared = collections.defaultdict(list), list(files), set()
    for file in files:
        parts, stem = file.relative_to(root).parts, file.name.partition(".")[0]
        shard = HUB_SHARD.fullmatch(file.name)
        word = next(filter(None, (around_split(name)[1] for name in reversed(parts))), None)
        is_converted = file.suffix == ".parquet" and re.fullmatch(r"\d{4}", stem) and len(parts) > 1
        if shard and (split_in(shard[1]) or not word):
            declared.add(name := shard[1])
        elif is_converted and (split_in(parts[-2]) or not word):
            declared.add(name := parts[-2].removeprefix("partial-"))
        else:
            name = word or stem.rstrip("0123456789-_") or "other"
        groups[name].append(file)
    splits = {split: groups[name] for split, name in named_splits(groups).items()}
    others = [name for name in groups if not split_in(name)]
    if len(others) == len(groups) and len(declared) < 2:
        return {"train": files}
    if "train" not in splits and len(others) == 1:  # as with data.parquet beside test.parquet
        splits["train"] = splits.pop(spelt(others[0]))
    return splits


def train_beside(file: Path) -> list[Path]:
    """Returns the train split's files or folder beside a held-out one, as train.csv is for test.csv."""

    def pattern(name: str) -> tuple[str, str]:
        before, _, after = around_split(name)
        return before, re.sub(r"-\d{5}-of-\d{5}[^.]*|\d+", "", after)

    places = [file] if file.is_dir() else [file, file.parent]
    for place in places:
        if split_in(place.name) not in (None, "train"):
            names = (each for each in place.parent.iterdir() if split_in(each.name) == "train")
            alike = sorted(each for each in names if pattern(each.name) == pattern(place.name))
            files = (
                alike
                if place is file
                else [x for each in alike for x in sorted(each.glob(f"*{file.suffix}"))]
            )
            if files := [each for each in files if each.is_dir() == file.is_dir()]:
                return files
    return []
