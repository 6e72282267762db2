"""Writes the arguments that would load a folder that was refused, from the patterns in its paths."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from input_pipeline.base.errors import DataError
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.layouts.inferred import BATCH, Tree
from input_pipeline.datasets.layouts.layout import THE_REST, Layout, Match
from input_pipeline.datasets.layouts.pairs import Pair
from input_pipeline.datasets.leftovers import Fix, as_patterns, leftovers
from input_pipeline.datasets.listing import Listing, folder_of, name_of, stem_of, suffix_of
from input_pipeline.datasets.split_words import (
    UNASSIGNED,
    among_siblings,
    around_split,
    named_splits,
    split_in,
)
from input_pipeline.datasets.tables.table import Missing, plain
from input_pipeline.datasets.templates import Template, escaped

_MOST_FIXES = 4


def for_pairs(listing: Listing, request: Request, pairs: Iterable[Pair]) -> list[Fix]:
    """Returns a call for each kind of partner that was found."""
    fixes, tree = dict[str, Fix](), Tree(listing.photos)
    for pair in sorted(pairs, key=lambda pair: split_in(pair.image) != "train"):
        image, partner = _templates(tree, pair)
        if partner in fixes or len(fixes) == _MOST_FIXES:
            continue
        field, what = ("segmentation", "masks") if pair.is_mask else ("target", "images that pair with them")
        others = _other_splits(listing.photos, image, partner)
        if arguments := completed(listing, request, {"image": [image, *others], field: [partner]}):
            fixes[partner] = f"If the images are {image} and {partner} are {what}", arguments
    return list(fixes.values())


def for_folders(listing: Listing, request: Request, images: Sequence[str]) -> list[Fix]:
    """Returns a call for each thing that the folders above most of the images could be."""
    tree = Tree(images)
    depths = collections.Counter(folder.count("/") for folder, files in tree.files.items() for _ in files)
    folders = [folder for folder in tree.files if folder.count("/") == depths.most_common(1)[0][0]]
    parts = _abstracted(tree, max(folders, key=lambda folder: len(tree.files[folder])).split("/")[:-1])
    free = [place for place, part in enumerate(parts) if part is None]

    def template(**names: int) -> str:
        by_place = {place: f"{{{name}}}" for name, place in names.items()}
        return "".join(f"{by_place.get(place) or part or '*'}/" for place, part in enumerate(parts)) + "*"

    def example(place: int) -> str:
        return f"{folders[0].split('/')[place]}/"

    readings = {f"If folders such as {example(n)} are classes": template(label=n) for n in free[::-1][:2]}
    if len(free) > 1 and "{split}" not in parts:
        when = f"If {example(free[0])} is a split and {example(free[-1])} a class"
        readings[when] = template(split=free[0], label=free[-1])
    readings["If the folders give no labels"] = template()
    fixes = list[Fix]()
    for when, text in readings.items():
        if arguments := completed(listing, request, {"image": [text, *_other_splits(images, text)]}):
            if "{split}" in text and "{split}" not in parts:
                arguments = _with_named_splits(arguments, tree, folders[0].split("/")[: free[0]])
            fixes.append((when, arguments))
    return fixes


def _with_named_splits(arguments: dict[str, Any], tree: Tree, above: Sequence[str]) -> dict[str, Any]:
    """Takes the largest of some folders for train."""
    parent = "".join(f"{name}/" for name in above)
    ranked = sorted(tree.children[parent], key=lambda name: -tree.children[parent][name])
    names = ["train", "test"] if len(ranked) == 2 else ["train", *ranked[1:]]
    return arguments | {
        "splits": {k: f"{escaped(parent + v)}/**" for k, v in zip(names, ranked, strict=True)}
    }


def _abstracted(tree: Tree, folders: Sequence[str], fixed: Iterable[int] = ()) -> list[str | None]:
    """Returns a template for each of a path's folders: {split}, None where it varies, or else its name."""
    parts, parent, fixed = list[str | None](), "", set(fixed)
    for place, name in enumerate(folders):
        siblings, rest = list(tree.children[parent]), folders[place + 1 :]
        alike = [each for each in siblings if _leads_to_images(tree, f"{parent}{each}/", len(rest))]
        if name in among_siblings(siblings) and "{split}" not in parts:
            parts.append("{split}")
        else:
            parts.append(None if len(alike) > 1 and place not in fixed else escaped(name))
        parent += f"{name}/"
    return parts


def _leads_to_images(tree: Tree, folder: str, depth: int) -> bool:
    if not depth:
        return folder in tree.files
    return any(
        _leads_to_images(tree, f"{folder}{name}/", depth - 1) for name in tree.children.get(folder, ())
    )


def _templates(tree: Tree, pair: Pair) -> tuple[str, str]:
    """Generalizes one pair of paths: what they share may vary, and what tells them apart is kept."""
    ours, theirs = pair.image.split("/")[:-1], pair.partner.split("/")[:-1]
    parts = _abstracted(tree, ours, [place for place, name in enumerate(ours) if name not in theirs])
    free = [place for place, part in enumerate(parts) if part is None]
    for number, place in enumerate(free):
        is_class = place == free[-1] and not BATCH.fullmatch(plain(ours[place]))
        parts[place] = "{label}" if is_class else f"{{folder{number or ''}}}"
    by_name = dict(zip(ours, map(str, parts), strict=True))
    split = next((name for name, part in by_name.items() if part == "{split}"), None)

    def literal(text: str) -> str:
        return escaped(text).replace(split, "{split}") if split else escaped(text)

    (head, _, tail), (other_head, _, other_tail) = (_around(x, pair.key) for x in (pair.image, pair.partner))
    if head == other_head:
        head = other_head = ""
    if other_tail.startswith(tail):
        tail, other_tail = "", other_tail[len(tail) :]
    suffixes = [suffix_of(pair.image), suffix_of(pair.partner)]
    folders = [[by_name.get(name) or literal(name) for name in own] for own in (ours, theirs)]
    if len({suffix_of(file).lower() for file in tree.files[folder_of(pair.image)]}) > 1 and ours != theirs:
        suffixes[0] = ".*"
    names = [f"{literal(a)}{{name}}{literal(b)}" for a, b in ((head, tail), (other_head, other_tail))]
    image, partner = ("/".join([*x, y + z]) for x, y, z in zip(folders, names, suffixes, strict=True))
    return image, partner


def _around(file: str, key: str) -> tuple[str, str, str]:
    stem = stem_of(file)
    starts = [found.start() for found in re.finditer(re.escape(key), stem)]
    start = next((n for n in starts if not stem[n + len(key) : n + len(key) + 1].isalnum()), starts[0])
    return stem[:start], key, stem[start + len(key) :]


def _other_splits(images: Sequence[str], *texts: str) -> list[str]:
    """Returns templates for the splits that lie otherwise, as a test split with no labels does."""
    templates = list(map(Template, texts))
    if "split" not in templates[0].names:
        return []
    firsts = {folder_of(file): file for file in images}.values()
    matches = {file: next(filter(None, (x.match(file) for x in templates)), None) for file in firsts}
    covered = {
        split_in(found["split"]) for found in matches.values() if found and "split" in found.re.groupindex
    }
    others = list[str]()
    for folders in (file.split("/")[:-1] for file, found in matches.items() if not found):
        if (splits := among_siblings(folders)) and split_in(splits[0]) not in covered:
            others.append("".join("{split}/" if x == splits[0] else f"{escaped(x)}/" for x in folders) + "*")
    return list(dict.fromkeys(others))


def split_lists(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns the text files that are named for splits. Of several sets of such lists, it takes the first."""
    lists = collections.defaultdict[str, list[str]](list)
    for file in files:
        if file.lower().endswith((".txt", ".lst")) and (word := around_split(stem_of(file))[1]):
            if not any(name_of(each) == name_of(file) for each in lists[word]):
                lists[word].append(escaped(file))
    return {split: lists[word] for split, word in named_splits(lists).items()}


def completed(
    listing: Listing, request: Request, files: Mapping[str, Sequence[str]]
) -> dict[str, Any] | None:
    """Returns the arguments that load these templates, with whatever else it takes to account for every file."""
    arguments = {"files": {field: own[0] if len(own) == 1 else list(own) for field, own in files.items()}}
    arguments["files"] = arguments["files"] if len(files) > 1 else arguments["files"]["image"]  # type: ignore[assignment]
    return with_the_rest(listing, request, Layout("", files, is_given=True), arguments)


def with_the_rest(
    listing: Listing, request: Request, layout: Layout, arguments: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Adds `splits`, `ignore` and `skip_bad_files` to a layout's arguments, where they are needed."""
    arguments = dict(arguments)
    if isinstance(request.splits, dict):
        layout = dataclasses.replace(layout, splits=request.splits, has_users_splits=True)
    try:
        match = Match(layout, listing, request)
    except (DataError, ValueError):
        return None
    if len(match.rows) == 1 and (lists := split_lists(leftovers(listing, match.claimed))):
        with contextlib.suppress(DataError):
            splits = {**lists, UNASSIGNED: [THE_REST]}
            match = Match(dataclasses.replace(layout, splits=splits, has_users_splits=True), listing, request)
            arguments["splits"] = {
                k: v[0] if len(v) == 1 else v for k, v in splits.items() if k in match.rows
            }
    if not match.rows:
        return None
    if left := leftovers(listing, match.claimed):
        arguments["ignore"] = list(as_patterns(left, match.claimed))
    for files in match.partners.values():
        if any(len({isinstance(files[row], Missing) for row in rows}) > 1 for rows in match.rows.values()):
            arguments["skip_bad_files"] = True
    return arguments
