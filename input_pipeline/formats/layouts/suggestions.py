"""Writes the arguments that would load a folder that was refused, from the patterns in its paths."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.layouts.inferred import BATCH, Tree
from input_pipeline.formats.layouts.layout import THE_REST, Layout, Match
from input_pipeline.formats.layouts.pairs import Pair, find_pairs
from input_pipeline.formats.leftovers import Fix, as_patterns, leftovers
from input_pipeline.formats.listing import Listing, folder_of, name_of, stem_of, suffix_of
from input_pipeline.formats.split_names import (
    UNASSIGNED,
    among_siblings,
    around_split,
    named_splits,
    split_in,
)
from input_pipeline.formats.tables.table import Missing, plain
from input_pipeline.formats.templates import Template, any_of, escaped
from input_pipeline.schema import DataError

_MOST_KINDS_OF_PAIRS, _NAMES_LOOKED_AT = 3, 2000
_SPLIT_IN_A_NAME = re.compile(
    r"(?P<before>^|[-_. ])(?P<word>train(ing)?|val(id|idation)?|test(ing)?)(?![a-z])(?P<after>[-_. ]?)", re.I
)

Reading = tuple[str, dict[str, list[str]], dict[str, list[str]]]  # a condition, `files` and `splits`


def other_readings(listing: Listing, request: Request) -> list[Fix]:
    """Returns a call for each thing that the images could be: pairs, classes, splits, or just images."""
    tree = Tree(listing.images)
    paired, unpaired = list(_of_pairs(tree, listing)), list(_of_folders(tree, listing))
    fixes = list[Fix]()
    for when, files, splits in [*paired, *(unpaired[:1] if paired else unpaired)]:
        given = dataclasses.replace(request, splits=splits or request.splits)
        try:
            match = Match(Layout("", files, is_given=True), listing, given)
            arguments = _completed(match, given)
        except (DataError, ValueError):
            continue
        if "train" not in match.rows:
            continue
        written = _as_written(files)
        arguments = {"files": written if len(files) > 1 else written["image"], **arguments}
        fixes.append((when, arguments | ({"splits": _as_written(splits)} if splits else {})))
    return fixes


def with_and_without_classes(listing: Listing, request: Request) -> list[Fix]:
    """Returns the calls for images and masks whose folders are classes, and for those whose are not."""
    fixes = other_readings(listing, request)[:1]
    if not fixes or not isinstance(files := fixes[0][1]["files"], dict):
        return fixes

    def renamed(texts: str | list[str]) -> Any:
        return texts.replace("{label}", "{part}") if isinstance(texts, str) else list(map(renamed, texts))

    unlabelled = {**fixes[0][1], "files": {field: renamed(texts) for field, texts in files.items()}}
    return [("If they are classes", fixes[0][1]), ("If they are not", unlabelled)]


def for_split_lists(match: Match, request: Request) -> list[Fix]:
    """Returns the call that takes up the split lists, or the images in no list, that a layout left over."""
    arguments = _completed(match, request)
    when = (
        "For a split of the images in no list" if request.split_patterns else "If the lists give the splits"
    )
    return [(when, arguments)] if "splits" in arguments else []


def splits_in_names(images: Sequence[str]) -> dict[str, str]:
    """Returns a pattern for each split, if most names hold one, as train_1.jpg and test_1.jpg do."""
    sample, patterns = images[:: 1 + len(images) // _NAMES_LOOKED_AT], dict[str, str]()
    words = [found for file in sample if (found := _SPLIT_IN_A_NAME.search(name_of(file)))]
    for found in words:
        before = f"*{found['before']}" if found["before"] else ""
        patterns.setdefault(str(split_in(found["word"])), f"**/{before}{found['word']}{found['after']}*")
    return patterns if 2 * len(words) > len(sample) and len(patterns) > 1 and "train" in patterns else {}


def _as_written(values: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {name: own[0] if len(own) == 1 else list(own) for name, own in values.items()}


def _completed(match: Match, request: Request) -> dict[str, Any]:
    """Returns the `splits`, `ignore` and `skip_bad_files` with which a layout accounts for every file."""
    listing, arguments = match.listing, dict[str, Any]()
    lists = request.split_patterns or (
        len(match.rows) == 1 and _split_lists(leftovers(listing, match.claimed))
    )
    if lists and [THE_REST] not in lists.values():
        splits = {**lists, UNASSIGNED: [THE_REST]}
        try:
            match = Match(match.layout, listing, dataclasses.replace(request, splits=splits))
        except DataError:
            pass  # They are lists of something else.
        else:
            if UNASSIGNED in match.rows or not request.split_patterns:
                arguments["splits"] = _as_written(splits if UNASSIGNED in match.rows else lists)
    if left := leftovers(listing, match.claimed):
        arguments["ignore"] = list(as_patterns(left, match.claimed))
    for files in match.partners.values():
        if any(len({isinstance(files[row], Missing) for row in rows}) > 1 for rows in match.rows.values()):
            arguments["skip_bad_files"] = True
    return arguments


def _split_lists(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns the text files that are named for splits. Of several sets of such lists, it takes the first."""
    lists = collections.defaultdict[str, dict[str, str]](dict)
    for file in files:
        if file.lower().endswith((".txt", ".lst")) and (word := around_split(stem_of(file))[1]):
            lists[word].setdefault(name_of(file), escaped(file))
    return {split: list(lists[word].values()) for split, word in named_splits(lists).items()}


def _of_pairs(tree: Tree, listing: Listing) -> Iterator[Reading]:
    def distance(pair: Pair) -> tuple[int, bool]:
        return len({*pair.image.split("/")[:-1]} ^ {*pair.partner.split("/")[:-1]}), split_in(
            pair.image
        ) != "train"

    pairs, explained = sorted(find_pairs(listing), key=distance), list[str]()
    partners = {pair.partner for pair in pairs}
    for pair in [pair for pair in pairs if pair.image not in partners] or pairs:
        if len(explained) == _MOST_KINDS_OF_PAIRS or any_of(explained)(pair.partner):
            continue
        image, partner = _templates(tree, pair)
        explained.append(partner)
        field, what = ("segmentation", "masks") if pair.is_mask else ("target", "paired images")
        if splits := _with_unnamed_train(tree, image):
            image, partner = (text.replace("{split}", "{part}") for text in (image, partner))
        others = [] if splits else _other_splits(listing.images, image, partner)
        yield f"If {partner} are {what}", {"image": [image, *others], field: [partner]}, splits


def _with_unnamed_train(tree: Tree, template: str) -> dict[str, list[str]]:
    """Returns each split's pattern, if all split folders but that of train are named as splits are."""
    parent = template.partition("{split}")[0]
    splits = named_splits(tree.children.get(parent, ()) if parent != template else ())
    others = [name for name in splits.values() if not split_in(name)]
    if "train" in splits or len(others) != 1:
        return {}
    return {"train" if x in others else split: [f"{escaped(parent + x)}/**"] for split, x in splits.items()}


def _of_folders(tree: Tree, listing: Listing) -> Iterator[Reading]:
    """Yields what the folders above most of the images could be."""
    depth = collections.Counter(file.count("/") for file in listing.images).most_common(1)[0][0]
    folders = [folder for folder in tree.files if folder.count("/") == depth]
    largest = max(folders, key=lambda folder: (split_in(folder) == "train", len(tree.files[folder])))
    names = largest.split("/")[:-1]
    parts = _abstracted(tree, names)
    beside = tree.children["".join(f"{name}/" for name in names[:-1])]
    if parts[-1:] == ["{split}"] and 2 * len(among_siblings(list(beside))) <= len(beside):
        parts[-1] = None  # A class may be called "train".
    free = [place for place, part in enumerate(parts) if part is None]

    def with_label(label: int | None) -> dict[str, list[str]]:
        text = "".join("{label}/" if n == label else f"{part or '*'}/" for n, part in enumerate(parts)) + "*"
        return {"image": [text, *_other_splits(listing.images, text)]}

    has_several = sum(split_in(name) == "train" for name in beside) > 1
    if has_several and (word := re.fullmatch(r"(?i)train([-_ ]?)\w+", "".join(names[-1:]))):
        start = "".join(f"{part or '*'}/" for part in parts[:-1])
        yield (
            f"If {names[-1]}/ is a split and a class",
            {"image": [f"{start}{{split}}{word[1]}{{label}}/*"]},
            {},
        )
    for place in free[::-1][:2]:
        yield f"If folders such as {names[place]}/ are classes", with_label(place), {}
    parent = "".join(f"{name}/" for name in names[: free[0]]) if free else ""
    if len(free) > 1 and "{split}" not in parts and len(sizes := tree.children[parent]) <= 3:
        ranked = sorted(sizes, key=lambda name: ("train" not in name.lower(), -sizes[name]))
        patterns = {
            k: [f"{escaped(parent + v)}/**"]
            for k, v in zip(("train", "test", "validation"), ranked, strict=False)
        }
        yield f"If {ranked[0]}/ is the train split", with_label(free[-1]), patterns
    yield "If the folders give no labels", with_label(None), {}


def _abstracted(tree: Tree, folders: Sequence[str], fixed: Sequence[int] = ()) -> list[str | None]:
    """Returns a template for each of a path's folders: {split}, None where it varies, or else its name."""
    parts, parent = list[str | None](), ""
    for place, name in enumerate(folders):
        siblings, depth = list(tree.children[parent]), len(folders) - place - 1
        alike = [each for each in siblings if _leads_to_images(tree, f"{parent}{each}/", depth)]
        has_splits = any(split_in(each) == "train" for each in among_siblings(siblings))
        is_split_again = "{split}" in parts and name == folders[parts.index("{split}")]
        if is_split_again or ("{split}" not in parts and name in among_siblings(siblings) and has_splits):
            parts.append("{split}")
        else:
            parts.append(None if len(alike) > 1 and place not in fixed else escaped(name))
        parent += f"{name}/"
    return parts


def _leads_to_images(tree: Tree, folder: str, depth: int) -> bool:
    if not depth:
        return folder in tree.files
    return any(_leads_to_images(tree, f"{folder}{x}/", depth - 1) for x in tree.children.get(folder, ()))


def _templates(tree: Tree, pair: Pair) -> tuple[str, str]:
    """Generalizes one pair of paths: what they share may vary, and what tells them apart is kept."""
    ours, theirs = pair.image.split("/")[:-1], pair.partner.split("/")[:-1]
    parts = _abstracted(tree, ours, [place for place, name in enumerate(ours) if name not in theirs])
    free = [place for place, part in enumerate(parts) if part is None]
    for number, place in enumerate(free):
        siblings = tree.children["".join(f"{name}/" for name in ours[:place])]
        if "{split}" not in parts and among_siblings(list(siblings)):
            parts[place] = "{split}"
        elif pair.is_mask and place == free[-1] and not BATCH.fullmatch(plain(ours[place])):
            parts[place] = "{label}"
        else:
            parts[place] = f"{{folder{number or ''}}}"
    by_name = dict(zip(ours, map(str, parts), strict=True))
    split = next((name for name, part in by_name.items() if part == "{split}"), None)

    def literal(text: str) -> str:
        return escaped(text).replace(split, "{split}") if split else escaped(text)

    (head, tail), (other_head, other_tail) = _around(pair.image, pair.key), _around(pair.partner, pair.key)
    if head == other_head:
        head = other_head = ""
    if other_tail.startswith(tail):
        tail, other_tail = "", other_tail[len(tail) :]
    is_mixed = len({suffix_of(file).lower() for file in tree.files[folder_of(pair.image)]}) > 1
    suffix = ".*" if is_mixed and ours != theirs else suffix_of(pair.image)
    image = [*map(by_name.__getitem__, ours), f"{literal(head)}{{name}}{literal(tail)}{suffix}"]
    partner = [by_name.get(name) or literal(name) for name in theirs]
    partner.append(f"{literal(other_head)}{{name}}{literal(other_tail)}{suffix_of(pair.partner)}")
    return "/".join(image), "/".join(partner)


def _around(file: str, key: str) -> tuple[str, str]:
    """Returns what comes before and after the key in a file's name."""
    stem = stem_of(file)
    starts = [found.start() for found in re.finditer(re.escape(key), stem)]
    start = next((n for n in starts if not stem[n + len(key) : n + len(key) + 1].isalnum()), starts[0])
    return stem[:start], stem[start + len(key) :]


def _other_splits(images: Sequence[str], *texts: str) -> list[str]:
    """Returns templates for the splits that lie otherwise, as a test split with no labels does."""
    templates, covered, unmatched = list(map(Template, texts)), set(), []
    if "split" not in templates[0].names:
        return []
    for file in {folder_of(file): file for file in images}.values():
        if found := next(filter(None, (template.match(file) for template in templates)), None):
            covered.add(split_in(found.groupdict().get("split", "")))
        else:
            unmatched.append(file.split("/")[:-1])
    others = list[str]()
    for folders in unmatched:
        if (splits := among_siblings(folders)) and split_in(splits[0]) not in covered:
            others.append("".join("{split}/" if x == splits[0] else f"{escaped(x)}/" for x in folders) + "*")
    return list(dict.fromkeys(others))
