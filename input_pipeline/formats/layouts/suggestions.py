"""Suggests the arguments that would load a folder that was refused, from the patterns in its paths.

Each suggestion is tried on the folder first, and completed with whatever else it needs to account for every
file.
"""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.layouts.inferred import BATCH, FolderTree
from input_pipeline.formats.layouts.layout import THE_REST, Layout, Match
from input_pipeline.formats.layouts.pairs import Pair, find_pairs
from input_pipeline.formats.leftovers import Fix, as_patterns, leftovers
from input_pipeline.formats.listing import Listing, folder_of, name_of, stem_of, suffix_of
from input_pipeline.formats.split_names import (
    UNASSIGNED,
    named_splits,
    partition_at_split,
    split_in,
    split_names_among,
)
from input_pipeline.formats.tables.table import Missing, plain
from input_pipeline.formats.templates import Template, any_of, escaped
from input_pipeline.schema import DataError

_MAX_PAIR_GUESSES = 3
_NAMES_SAMPLED = 2000
_SPLIT_IN_NAME = re.compile(
    r"(?P<before>^|[-_. ])(?P<word>train(ing)?|val(id|idation)?|test(ing)?)(?![a-z])(?P<after>[-_. ]?)", re.I
)


class _Guess(NamedTuple):
    """One thing that a folder could be: a condition such as "If ...", and `load`'s `files` and `splits`."""

    condition: str
    files: dict[str, list[str]]
    splits: Mapping[str, list[str]] = {}


def suggest_layouts(listing: Listing, request: Request) -> list[Fix]:
    """Returns arguments for each thing that the images could be: pairs, classes, splits, or just images."""
    tree = FolderTree(listing.images)
    paired = list(_guess_pairs(tree, listing))
    unpaired = list(_guess_folders(tree, listing))
    fixes = list[Fix]()
    for condition, files, splits in paired + (unpaired[:1] if paired else unpaired):
        trial = dataclasses.replace(request, splits=splits or request.splits)
        try:
            match = Match(Layout("", files, is_given=True), listing, trial)
            extra = _extra_arguments(match, trial)
        except (DataError, ValueError):
            continue
        if "train" in match.rows:
            templates = _as_argument(files)
            arguments = {"files": templates if len(files) > 1 else templates["image"], **extra}
            if splits:
                arguments["splits"] = _as_argument(splits)
            fixes.append((condition, arguments))
    return fixes


def with_and_without_classes(listing: Listing, request: Request) -> list[Fix]:
    """Returns arguments for images and masks in subfolders: if those are classes, and if they are not."""
    fixes = suggest_layouts(listing, request)[:1]
    if not fixes or not isinstance(fixes[0][1]["files"], dict):
        return fixes
    _, labelled = fixes[0]

    def without_label(text: str | list[str]) -> Any:
        return text.replace("{label}", "{part}") if isinstance(text, str) else list(map(without_label, text))

    files = {field: without_label(templates) for field, templates in labelled["files"].items()}
    return [("If they are classes", labelled), ("If they are not", {**labelled, "files": files})]


def suggest_split_lists(match: Match, request: Request) -> list[Fix]:
    """Returns arguments that use the split lists that a layout left over, or the images in no list."""
    arguments = _extra_arguments(match, request)
    if "splits" not in arguments:
        return []
    if request.split_patterns:
        return [("For a split of the images in no list", arguments)]
    return [("If the lists give the splits", arguments)]


def splits_in_names(images: Sequence[str]) -> dict[str, str]:
    """Returns a pattern for each split if most names contain one, as train_1.jpg does, and otherwise {}."""
    sample = images[:: 1 + len(images) // _NAMES_SAMPLED]
    matches = [match for file in sample if (match := _SPLIT_IN_NAME.search(name_of(file)))]
    patterns: dict[str, str] = {}
    for match in matches:
        before = f"*{match['before']}" if match["before"] else ""
        patterns.setdefault(str(split_in(match["word"])), f"**/{before}{match['word']}{match['after']}*")
    return patterns if 2 * len(matches) > len(sample) and len(patterns) > 1 and "train" in patterns else {}


def _as_argument(templates: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Returns templates as a user would write them, with a string in place of a list of one."""
    return {name: texts[0] if len(texts) == 1 else list(texts) for name, texts in templates.items()}


def _extra_arguments(match: Match, request: Request) -> dict[str, Any]:
    """Returns the `splits`, `ignore` and `skip_bad_files` with which a layout accounts for every file."""
    listing = match.listing
    arguments: dict[str, Any] = {}
    lists = request.split_patterns
    if not lists and len(match.rows) == 1:
        lists = _find_split_lists(leftovers(listing, match.claimed))
    if lists and [THE_REST] not in lists.values():
        rest = UNASSIGNED if "train" in lists or request.split_patterns else "train"
        splits = {**lists, rest: [THE_REST]}
        with contextlib.suppress(DataError):  # They may be lists of something else.
            match = Match(match.layout, listing, dataclasses.replace(request, splits=splits))
            if rest in match.rows:
                arguments["splits"] = _as_argument(splits)
            elif not request.split_patterns:
                arguments["splits"] = _as_argument(lists)
    if left := leftovers(listing, match.claimed):
        arguments["ignore"] = list(as_patterns(left, match.claimed))
    for files in match.partners.values():
        for rows in match.rows.values():
            if 0 < sum(isinstance(files[row], Missing) for row in rows) < len(rows):
                arguments["skip_bad_files"] = True
    return arguments


def _find_split_lists(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns the text files that are named for splits. Of several with one name, it takes the first."""
    lists = collections.defaultdict[str, dict[str, str]](dict)
    for file in files:
        if file.lower().endswith((".txt", ".lst")) and (word := partition_at_split(stem_of(file))[1]):
            lists[word].setdefault(name_of(file), escaped(file))
    return {split: list(lists[word].values()) for split, word in named_splits(lists).items()}


def _guess_pairs(tree: FolderTree, listing: Listing) -> Iterator[_Guess]:
    """Yields the ways in which the images could be paired with masks or other images, the nearest first."""

    def distance(pair: Pair) -> tuple[int, bool]:
        unshared_folders = set(_folders_of(pair.image)) ^ set(_folders_of(pair.partner))
        return len(unshared_folders), split_in(pair.image) != "train"

    pairs = sorted(find_pairs(listing), key=distance)
    targets = {pair.partner for pair in pairs}
    suggested: list[str] = []
    for pair in [pair for pair in pairs if pair.image not in targets] or pairs:
        if len(suggested) == _MAX_PAIR_GUESSES or any_of(suggested)(pair.partner):
            continue
        image, target = _pair_templates(tree, pair)
        suggested.append(target)
        field, what = ("segmentation", "masks") if pair.is_mask else ("target", "paired images")
        if splits := _splits_with_unnamed_train(tree, image):
            image, target = image.replace("{split}", "{part}"), target.replace("{split}", "{part}")
        others = [] if splits else _templates_of_other_splits(listing.images, image, target)
        yield _Guess(f"If {target} are {what}", {"image": [image, *others], field: [target]}, splits)


def _splits_with_unnamed_train(tree: FolderTree, template: str) -> dict[str, list[str]]:
    """Returns each split's pattern if only the train split's folder lacks a split's name, or else {}."""
    parent = template.partition("{split}")[0]
    splits = named_splits(tree.children.get(parent, ()) if parent != template else ())
    unnamed = [name for name in splits.values() if not split_in(name)]
    if "train" in splits or len(unnamed) != 1:
        return {}
    return {
        "train" if name in unnamed else split: [f"{escaped(parent + name)}/**"]
        for split, name in splits.items()
    }


def _guess_folders(tree: FolderTree, listing: Listing) -> Iterator[_Guess]:
    """Yields what the folders above most of the images could be: classes, splits or neither."""
    depth = collections.Counter(file.count("/") for file in listing.images).most_common(1)[0][0]
    folders = [folder for folder in tree.files if folder.count("/") == depth]
    largest = max(folders, key=lambda folder: (split_in(folder) == "train", len(tree.files[folder])))
    names = _folders_of(largest)
    parts = _generalize_folders(tree, names)
    siblings = tree.children[_folder_path(names[:-1])]
    if parts[-1:] == ["{split}"] and 2 * len(split_names_among(list(siblings))) <= len(siblings):
        parts[-1] = None  # A class may be called "train".
    varying = [level for level, part in enumerate(parts) if part is None]
    patterns = [part or "*" for part in parts]

    def files_labelled_at(label_level: int | None) -> dict[str, list[str]]:
        path = _folder_path(
            "{label}" if level == label_level else part for level, part in enumerate(patterns)
        )
        return {"image": [f"{path}*", *_templates_of_other_splits(listing.images, f"{path}*")]}

    has_several_trains = sum(split_in(name) == "train" for name in siblings) > 1
    if has_several_trains and names and (match := re.fullmatch(r"(?i)train([-_ ]?)\w+", names[-1])):
        template = f"{_folder_path(patterns[:-1])}{{split}}{match[1]}{{label}}/*"
        yield _Guess(f"If {names[-1]}/ is a split and a class", {"image": [template]})
    for level in reversed(varying[-2:]):
        yield _Guess(f"If folders such as {names[level]}/ are classes", files_labelled_at(level))
    if len(varying) > 1 and "{split}" not in parts:
        parent = _folder_path(names[: varying[0]])
        sizes = tree.children[parent]
        if len(sizes) <= 3:
            ranked = sorted(sizes, key=lambda name: ("train" not in name.lower(), -sizes[name]))
            assigned = zip(("train", "test", "validation"), ranked, strict=False)
            splits = {split: [f"{escaped(parent + name)}/**"] for split, name in assigned}
            yield _Guess(f"If {ranked[0]}/ is the train split", files_labelled_at(varying[-1]), splits)
    yield _Guess("If the folders give no labels", files_labelled_at(None))


def _folders_of(path: str) -> list[str]:
    return path.split("/")[:-1]


def _folder_path(names: Iterable[str]) -> str:
    return "".join(f"{name}/" for name in names)


def _generalize_folders(
    tree: FolderTree, names: Sequence[str], fixed: Sequence[int] = ()
) -> list[str | None]:
    """Returns a template for each of a path's folders: "{split}", None if it varies, or else its own name.

    Args:
        tree: All the folders.
        names: The path's folders, from the top down.
        fixed: The levels that must not be taken to vary.
    """
    parts: list[str | None] = []
    for level, name in enumerate(names):
        parent = _folder_path(names[:level])
        siblings = list(tree.children[parent])
        if "{split}" in parts:
            is_split = name == names[parts.index("{split}")]
        else:
            splits = split_names_among(siblings)
            is_split = name in splits and "train" in map(split_in, splits)
        if is_split:
            parts.append("{split}")
        else:
            depth = len(names) - level - 1
            alike = sum(_has_images_at(tree, f"{parent}{sibling}/", depth) for sibling in siblings)
            parts.append(None if alike > 1 and level not in fixed else escaped(name))
    return parts


def _has_images_at(tree: FolderTree, folder: str, depth: int) -> bool:
    """Returns whether any image lies exactly `depth` levels of folders below this one."""
    if not depth:
        return folder in tree.files
    return any(_has_images_at(tree, f"{folder}{name}/", depth - 1) for name in tree.children.get(folder, ()))


def _pair_templates(tree: FolderTree, pair: Pair) -> tuple[str, str]:
    """Generalizes a pair of paths into templates. What they share may vary, and what differs is kept."""
    image_folders, target_folders = _folders_of(pair.image), _folders_of(pair.partner)
    unshared = [level for level, name in enumerate(image_folders) if name not in target_folders]
    parts = _generalize_folders(tree, image_folders, unshared)
    varying = [level for level, part in enumerate(parts) if part is None]
    for number, level in enumerate(varying):
        siblings = tree.children[_folder_path(image_folders[:level])]
        if "{split}" not in parts and split_names_among(list(siblings)):
            parts[level] = "{split}"
        elif pair.is_mask and level == varying[-1] and not BATCH.fullmatch(plain(image_folders[level])):
            parts[level] = "{label}"
        else:
            parts[level] = f"{{folder{number}}}" if number else "{folder}"
    part_by_name = dict(zip(image_folders, map(str, parts), strict=True))
    split = next((name for name, part in part_by_name.items() if part == "{split}"), None)

    def literal(text: str) -> str:
        return escaped(text).replace(split, "{split}") if split else escaped(text)

    def template(folders: Sequence[str], head: str, tail: str, suffix: str) -> str:
        path = _folder_path(part_by_name.get(name) or literal(name) for name in folders)
        return f"{path}{literal(head)}{{name}}{literal(tail)}{suffix}"

    image_head, image_tail = _around_key(pair.image, pair.key)
    target_head, target_tail = _around_key(pair.partner, pair.key)
    if image_head == target_head:
        image_head = target_head = ""
    if target_tail.startswith(image_tail):
        target_tail = target_tail.removeprefix(image_tail)
        image_tail = ""
    has_mixed_suffixes = len({suffix_of(file).lower() for file in tree.files[folder_of(pair.image)]}) > 1
    suffix = ".*" if has_mixed_suffixes and image_folders != target_folders else suffix_of(pair.image)
    return (
        template(image_folders, image_head, image_tail, suffix),
        template(target_folders, target_head, target_tail, suffix_of(pair.partner)),
    )


def _around_key(file: str, key: str) -> tuple[str, str]:
    """Returns the text before and after the key in a file's stem, preferring a key that ends a word."""
    stem = stem_of(file)
    matches = list(re.finditer(re.escape(key), stem))
    match = next((match for match in matches if not stem[match.end() :][:1].isalnum()), matches[0])
    return stem[: match.start()], stem[match.end() :]


def _templates_of_other_splits(images: Sequence[str], *texts: str) -> list[str]:
    """Returns templates for the splits that these templates miss, such as a test split with no labels."""
    templates = list(map(Template, texts))
    if "split" not in templates[0].names:
        return []
    covered, unmatched = set(), []
    for file in {folder_of(file): file for file in images}.values():  # One file stands for each folder.
        if match := next(filter(None, (template.match(file) for template in templates)), None):
            covered.add(split_in(match.groupdict().get("split", "")))
        else:
            unmatched.append(_folders_of(file))
    others = []
    for names in unmatched:
        if (splits := split_names_among(names)) and split_in(splits[0]) not in covered:
            others.append(
                _folder_path("{split}" if name == splits[0] else escaped(name) for name in names) + "*"
            )
    return list(dict.fromkeys(others))
