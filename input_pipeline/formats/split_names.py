"""The name of a folder, file or array can say which split it belongs to.

| Split | Words that name it, in any letter case |
|---|---|
| `train` | `train`, `training` |
| `validation` | `val`, `valid`, `validation`, `eval`, `evaluation`, `dev` |
| `test` | `test`, `testing`, `holdout`, `heldout`, `hold_out`, `held_out` |

The word can be part of a longer name, as in `seg_train`, `TestSet` or `val2017`. If several names suggest the
same split, such as `val` and `validation`, the most standard one gets it, and the others become splits under
their own names.

A table takes its splits from a split column, or else from the name of its file or folder. If nothing names a
split, all the examples are in `train`. A file or pattern that gives only one split can be loaded as `train`
too, so `ip.load("test.csv")` works.
"""

import collections
import re
from collections.abc import Collection, Iterable
from pathlib import Path

UNASSIGNED = "unassigned"  # The split of the rows or files that were given none.
HUB_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5}).*")  # How the Hugging Face hub names shards.

STANDARD_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Every word that suggests a split, with that split.
_SPLIT_WORDS = {
    **STANDARD_SPLITS,
    **dict.fromkeys(["eval", "evaluation", "dev"], "validation"),
    **dict.fromkeys(["holdout", "heldout", "hold_out", "held_out"], "test"),
}
# Such a word stands alone, or is joined on as in "xtrain" and "testset".
_SPLIT_WORD = re.compile(
    rf"(?:(?<![a-z])|(?<=^[xy]))({'|'.join(_SPLIT_WORDS)})(?=(?:set|data|images?|labels?)?(?![a-z]))"
)
# Text that can surround such a word without changing what it means.
_FILLER = re.compile(r"([\W_\d]|data|set|split|images?|imgs?|photos?|files|public|private)*")


def standard_split(name: str) -> str:
    """Returns "validation" for "val", and so on. Any other name is returned as it is."""
    return STANDARD_SPLITS.get(name.lower(), name)


def is_split(name: str) -> bool:
    """Returns whether the whole name is a standard spelling of a split."""
    return name.lower() in STANDARD_SPLITS


def partition_at_split(name: str) -> tuple[str, str | None, str]:
    """Returns the text before the last word that names a split, that word, and the rest, in lower case."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = list(_SPLIT_WORD.finditer(text))
    if not words:
        return text, None, ""
    last = words[-1]
    return text[: last.start()], last[0], text[last.end() :]


def split_in(name: str) -> str | None:
    """Returns the split that a name such as "seg_train" or "ValidSet" contains, or None."""
    return _SPLIT_WORDS.get(partition_at_split(name)[1] or "")


def split_names_among(names: Collection[str]) -> list[str]:
    """Returns the names that can only be splits, among sibling folders or the values of a column.

    "training_set" is one. "train_station" is not, unless it has a sibling such as "test_station".
    """
    parts = {name: partition_at_split(name) for name in names if split_in(name)}
    splits = collections.defaultdict(set)
    for before, word, after in parts.values():
        splits[before, after].add(_SPLIT_WORDS[str(word)])
    return [
        name
        for name, (before, _, after) in parts.items()
        if len(splits[before, after]) > 1 or _FILLER.fullmatch(before + after)
    ]


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """Gives each name a split of its own, and returns the names by split.

    If several names suggest the same split, it goes to the one with the most standard spelling, if there is
    just one. The others become splits under their own names.
    """
    suggested = {name: split_in(name) for name in names}
    splits = {}
    for name, split in suggested.items():
        rivals = [each for each in suggested if suggested[each] == split] if split else []
        best = [each for each in rivals if each.lower() == split] or list(filter(is_split, rivals)) or rivals
        chosen = split if split and best == [name] else spelt(name)
        while chosen in splits:
            chosen += "_"
        splits[chosen] = name
    return splits


def spelt(name: str) -> str:
    """Returns the name with "_" for each character that a split string cannot hold."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def files_by_split(files: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Groups files by the split in their names, or else in the name of a folder below `root`.

    The Hugging Face hub's NAME-00000-of-00002 and CONFIG/NAME/0000 declare splits that may have any name. If
    nothing shows a split, all the files are "train".
    """
    files = list(files)
    groups, declared = collections.defaultdict(list), set()
    for file in files:
        parts, stem = file.relative_to(root).parts, file.name.partition(".")[0]
        shard = HUB_SHARD.fullmatch(file.name)
        word = next(filter(None, (partition_at_split(name)[1] for name in reversed(parts))), None)
        is_hub_conversion = file.suffix == ".parquet" and re.fullmatch(r"\d{4}", stem) and len(parts) > 1
        if shard and (split_in(shard[1]) or not word):
            name = shard[1]
            declared.add(name)
        elif is_hub_conversion and (split_in(parts[-2]) or not word):
            name = parts[-2].removeprefix("partial-")
            declared.add(name)
        else:
            name = word or stem.rstrip("0123456789-_") or "other"
        groups[name].append(file)
    others = [name for name in groups if not split_in(name)]
    if len(others) == len(groups) and len(declared) < 2:
        return {"train": files}
    splits = {split: groups[name] for split, name in named_splits(groups).items()}
    if "train" not in splits and len(others) == 1:  # For example, data.parquet beside test.parquet.
        splits["train"] = splits.pop(spelt(others[0]))
    return splits


def train_beside(path: Path) -> list[Path]:
    """Returns the train split's files or folder beside a held-out one, such as train.csv for test.csv."""

    def pattern(name: str) -> tuple[str, str]:
        before, _, after = partition_at_split(name)
        return before, re.sub(r"-\d{5}-of-\d{5}[^.]*|\d+", "", after)

    named = [path] if path.is_dir() else [path, path.parent]  # A file's split may be in its folder's name.
    for held_out in named:
        if split_in(held_out.name) in (None, "train"):
            continue
        siblings = (each for each in held_out.parent.iterdir() if split_in(each.name) == "train")
        found = sorted(each for each in siblings if pattern(each.name) == pattern(held_out.name))
        if held_out is not path:
            found = [file for folder in found for file in sorted(folder.glob(f"*{path.suffix}"))]
        if found := [each for each in found if each.is_dir() == path.is_dir()]:
            return found
    return []
