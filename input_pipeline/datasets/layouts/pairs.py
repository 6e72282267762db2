"""Finds images that pair up with others, as masks and targets do. Such files are not examples of classes."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.datasets.listing import Listing, folder_of, has_photo_suffix, stem_of, suffix_of
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.split_words import split_in
from input_pipeline.datasets.tables.table import plain
from input_pipeline.photos.check import MOST_PIXELS
from input_pipeline.photos.viewing import open_image

_MASK = "masks?|labels?|labelled|labeled|annot|annotations?|ann|seg|segs|segmentations?|trimaps?|manual"
_TARGET = f"{_MASK}|gts?|ground_?truths?|targets?|outputs?|depths?|hr|high|clean|sharp|mean|ref|reference"
_INPUT = "inputs?|lr|low|noisy|blur|blurry|blurred"
_FILLER = r"\d|st|nd|train|training|val|valid|validation|test|testing|images?|imgs?|maps?|pixels?|class|_"
_NEGATION = re.compile(f"(^|_)(no|non|not|un|without)_?({_TARGET}|{_INPUT})")
_TAIL = re.compile(r"(?:[-_. ][^\W\d_][^\W_]*)+(?:_\d)?$")
_HEAD = re.compile(r"[^\W\d_]+[-_. ]?(?=.)")
_MOST_FOLDERS, _NAMES_LOOKED_AT, _MOST_OPENED, _PROBES = 64, 256, 256, 8
_MOST_LABELS, _COLOURS_OF_A_PHOTO, _SMALL_SIDE = 64, 128, 256


class Pair(NamedTuple):
    """An example of two kinds of files that pair up.

    Attributes:
        image: One image.
        partner: The file that pairs with it.
        key: The part of both names that they share.
        is_mask: Whether the partner is a label map, and not another image.
    """

    image: str
    partner: str
    key: str
    is_mask: bool


@functools.lru_cache(4096)
def _is_named(words: str, name: str) -> bool:
    return bool(re.fullmatch(f"(?:{_FILLER})*(?:{words})(?:{_FILLER}|{words})*", plain(name)[:40]))


def find_pairs(listing: Listing) -> Iterator[Pair]:
    """Yields an example of each pair of kinds whose names match, if one is a label map or named for a role.

    Matching names alone prove nothing: cat/0.png beside dog/0.png is ordinary.
    """
    kinds, opened = _kinds(listing.images), 0
    # Beside no_mask/, mask/ is a class.
    has_negation = any(_NEGATION.search(plain(name)) for kind in kinds for name in kind[:-3])
    for (kind, partners), (other, images) in itertools.permutations(kinds.items(), 2):
        probes = list(itertools.islice(partners, _PROBES))
        shared = [key for key in probes if key in images]
        if not shared or 2 * len(shared) < min(len(probes), len(images)):
            continue
        ours, theirs = [x for x in kind if x not in other], [x for x in other if x not in kind]
        if len({*map(split_in, ours + theirs)} - {None}) > 1:
            continue
        has_role = any(_is_named(_TARGET, x) for x in ours) or any(_is_named(_INPUT, x) for x in theirs)
        has_role &= not has_negation
        if not has_role and opened == _MOST_OPENED:
            continue
        opened += not has_role
        if not (has_role or _have_one_size(listing, partners[shared[0]], images[shared[0]])):
            continue
        paths = [(listing.path(partners[key]), listing.path(images[key])) for key in shared[:3]]
        is_mask = all(is_label_map_of(*pair) for pair in paths)
        if is_mask or (has_role and not is_label_map_of(*paths[0][::-1])):
            is_mask |= any(_is_named(_MASK, name) for name in ours)
            yield Pair(images[shared[0]], partners[shared[0]], shared[0], is_mask)


def _kinds(files: Sequence[str]) -> dict[tuple[str, ...], dict[str, str]]:
    """Groups some folders' files by their folders, and by how their names begin and end.

    Each group has its files by what is left of their names.
    """
    folders = collections.defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(file)
    names = sorted(folders)
    if len(names) > _MOST_FOLDERS:  # Those under different folders at the top come first.
        tops = collections.defaultdict(list)
        for name in names:
            tops[name.partition("/")[0]].append(name)
        share = max(_MOST_FOLDERS // len(tops), 4)
        names = [name for own in tops.values() for name in own[:share]][:_MOST_FOLDERS]
    kinds = collections.defaultdict[tuple[str, ...], dict[str, str]](dict)
    for folder in names:
        stems = list(map(stem_of, folders[folder]))
        heads, tails = _affixes(stems)
        for file, stem in zip(folders[folder], stems, strict=True):
            tail = next((x for x in tails if stem.endswith(x) and stem != x), "")
            head = next((x for x in heads if stem.startswith(x) and len(x + tail) < len(stem)), "")
            key = stem[len(head) : len(stem) - len(tail)]
            kinds[*folder.split("/")[:-1], head, tail, suffix_of(file).lower()][key] = file
    return kinds


def _affixes(stems: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words that many of a folder's names begin with, and end with, longest first."""
    step = 1 + len(stems) // _NAMES_LOOKED_AT
    sample = [stem for start in range(0, len(stems), 4 * step) for stem in stems[start : start + 4]]
    heads = collections.Counter(found[0] for stem in sample if (found := _HEAD.match(stem)))
    tails = collections.Counter[str]()
    for found in filter(None, (_TAIL.search(stem[-64:]) for stem in sample)):
        tails.update(found[0][mark.start() :] for mark in re.finditer(r"[-_. ](?=\D)", found[0]))
    least = max(2, len(sample) // 8)
    common = (
        [x for x, count in counts.items() if count >= least or _is_named(_TARGET, x)]
        for counts in (heads, tails)
    )
    found_heads, found_tails = (sorted(own, key=len, reverse=True)[:8] for own in common)
    # A word that only some names begin with is part of them, unless it gives a role.
    return [x for x in found_heads if 3 * heads[x] > len(sample) or _is_named(_TARGET, x)], found_tails


def _have_one_size(listing: Listing, *files: str) -> bool:
    """Reads only the files' headers. Where those do not tell, it answers True."""
    with contextlib.suppress(Exception):  # Decoders raise many kinds.
        return len({frozenset(open_image(listing.start_of(file)).size) for file in files}) == 1
    return True


def is_label_map_of(path: str, image: str) -> bool:
    """Whether a file has its image's size and few values, while the image has many or has more bands."""
    if not has_photo_suffix(path):
        return path.lower().endswith(".npy") and has_photo_suffix(image)
    with contextlib.suppress(Exception):  # A bad file is reported when it is stored.
        own, theirs = _look_at(PhotoFile.at(path)), _look_at(PhotoFile.at(image))
        if own.sides == theirs.sides and own.colours <= min(_MOST_LABELS, own.sides[0] * own.sides[1] // 4):
            return own.bands < theirs.bands or theirs.colours >= min(_COLOURS_OF_A_PHOTO, 8 * own.colours)
    return False


class _Looks(NamedTuple):
    sides: list[int]
    bands: int
    colours: int  # counted up to the number that only a photo has


@functools.lru_cache(4 * _MOST_OPENED)
def _look_at(file: PhotoFile) -> _Looks:
    image = open_image(file.read())
    sides, bands, colours = sorted(image.size), len(image.getbands()), _COLOURS_OF_A_PHOTO
    if image.format == "JPEG":  # It blends a mask's edges, so only one in black and white can be told.
        image.draft("RGB", (_SMALL_SIDE, _SMALL_SIDE))
        pixels = np.asarray(image.convert("RGB"))
        dark, light = (pixels.max(axis=2) < 32).mean(), (pixels.min(axis=2) > 223).mean()
        colours = 2 if dark + light > 0.9 and min(dark, light) > 0 else colours
    elif image.width * image.height <= MOST_PIXELS:
        is_deep = image.mode[0] in "IF"
        colours = len(np.unique(np.asarray(image)) if is_deep else image.getcolors(colours) or range(colours))
    return _Looks(sides, bands, colours)
