"""Finds images that pair up with others, as masks and targets do. Such files are not examples of classes."""

import collections
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.formats.image_files import PhotoFile
from input_pipeline.formats.listing import Listing, folder_of, has_photo_suffix, name_of, stem_of, suffix_of
from input_pipeline.formats.split_names import STANDARD_SPLITS
from input_pipeline.formats.tables.table import plain
from input_pipeline.images.check import MOST_PIXELS
from input_pipeline.images.decode import open_image

_FILLER = "|".join([*STANDARD_SPLITS, "images?", "imgs?", "maps?", "pixels?", "class"])
_MASK = re.compile(
    f"({_FILLER}|_|\\d)*(masks?|labels?|annot|annotations?|segs?|segmentations?)({_FILLER}|_|\\d)*"
)
_TARGET = re.compile(r"(.*_)?(gts?|ground_?truths?|hr)(_.*)?|(train_?|test_?)?(targets?|outputs?|depths?)\d*")
_INPUT = re.compile(r"(.*_)?lr(_.*)?|(train_?|test_?)?inputs?\d*")
# These are roles only beside their opposites. clean/ beside dirty/ is a class.
_OPPOSITES = {("high", "low"), ("clean", "noisy"), ("sharp", "blur"), ("sharp", "blurry"), ("mean", "real")}
_OPPOSITES |= set(
    itertools.product(("alpha", "matte", "trimap"), ("image", "images", "photo", "photos", "fg"))
)
_OF_CLASSES = re.compile(r"(^|_)(no|non|not|un|without)_?(mask|label|target)|^(medium|mid|moderate)$")
_SPLIT = re.compile("train|val|test")
_TAIL = re.compile(r"(?:[-_. ][^\W\d_][^\W_]*)+(?:_\d)?$")
_HEAD = re.compile(r"[^\W\d_]+[-_. ]?(?=.)")
_NUMBER = re.compile(r"\d+")
_MOST_FOLDERS, _NAMES_LOOKED_AT, _MOST_OPENED, _PROBES = 64, 256, 256, 8
_MOST_LABELS, _SMALL_SIDE = 64, 256

Kinds = dict[tuple[str, ...], dict[str, str]]  # each kind's files, by the part of their names that pairs them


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


def _names_a_partner(name: str) -> bool:
    return bool(_MASK.fullmatch(own := plain(name)[:32]) or _TARGET.fullmatch(own))


def find_pairs(listing: Listing) -> Iterator[Pair]:
    """Yields an example of each pair of kinds whose names match, if one is a label map or named for a role.

    Matching names alone prove nothing: cat/0.png beside dog/0.png is ordinary.
    """
    folders = _some_folders(listing.images)
    # Beside no_mask/, mask/ is a class.
    has_roles = not any(_OF_CLASSES.search(plain(name)) for folder in folders for name in folder.split("/"))
    pairs = _pairs_among(_by_affixes(folders), listing, has_roles)
    if first := next(pairs, None):
        return itertools.chain([first], pairs)
    return _pairs_among(_by_numbers(folders), listing, has_roles)


def _pairs_among(kinds: Kinds, listing: Listing, has_roles: bool) -> Iterator[Pair]:
    opened = 0
    for (kind, partners), (other, images) in itertools.permutations(kinds.items(), 2):
        probes = list(itertools.islice(partners, _PROBES))
        shared = [key for key in probes if key in images]
        if not shared or 2 * len(shared) < min(len(probes), len(images)):
            continue
        ours, theirs = [plain(x) for x in kind if x not in other], [plain(x) for x in other if x not in kind]
        splits = [{*_SPLIT.findall(" ".join(names))} for names in (ours, theirs)]
        if all(splits) and splits[0] != splits[1]:
            continue
        has_role = has_roles and (
            any(map(_names_a_partner, ours))
            or any(map(_INPUT.fullmatch, theirs))
            or not _OPPOSITES.isdisjoint(itertools.product(ours, theirs))
        )
        files = [(partners[key], images[key]) for key in shared[:3]]
        if not has_role:
            opened += 1
            if opened > _MOST_OPENED or not _have_one_shape(listing, *files[0]):
                continue
        paths = [(listing.path(partner), listing.path(image)) for partner, image in files]
        is_mask = all(is_label_map_of(*pair) for pair in paths)
        if is_mask or (has_role and not is_label_map_of(*paths[0][::-1])):
            shorter, longer = sorted(map(stem_of, files[0]), key=len)
            key = shorter if shorter in longer else shared[0]
            yield Pair(files[0][1], files[0][0], key, is_mask or any(_MASK.fullmatch(x[:32]) for x in ours))


def _some_folders(files: Sequence[str]) -> dict[str, list[str]]:
    """Returns the files of a limited number of folders, from under as many of those at the top as it can."""
    folders, tops = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(file)
    for name in sorted(folders):
        tops[name.partition("/")[0]].append(name)
    share = max(_MOST_FOLDERS // len(tops), 4)
    return {name: folders[name] for name in [x for own in tops.values() for x in own[:share]][:_MOST_FOLDERS]}


def _by_affixes(folders: Mapping[str, Sequence[str]]) -> Kinds:
    """Groups files by their folders and by the words that begin and end their names, as in a_mask.png."""
    kinds: Kinds = collections.defaultdict(dict)
    for folder, files in folders.items():
        stems = list(map(stem_of, files))
        heads, tails = _affixes(stems)
        for file, stem in zip(files, stems, strict=True):
            tail = next((x for x in tails if stem.endswith(x) and stem != x), "")
            head = next((x for x in heads if stem.startswith(x) and len(x + tail) < len(stem)), "")
            key = stem[len(head) : len(stem) - len(tail)]
            kinds[*folder.split("/")[:-1], head, tail, suffix_of(file).lower()][key] = file
    return kinds


def _by_numbers(folders: Mapping[str, Sequence[str]]) -> Kinds:
    """Groups each folder's first files by their names without the numbers, as in case_7_0000.png."""
    kinds: Kinds = collections.defaultdict(dict)
    for folder, files in folders.items():
        own: Kinds = collections.defaultdict(dict)
        for file in files[:_NAMES_LOOKED_AT]:
            if number := _NUMBER.search(stem_of(file)):
                own[*folder.split("/")[:-1], _NUMBER.sub("#", name_of(file))][number[0]] = file
        largest = sorted(own.items(), key=lambda item: -len(item[1]))[:_PROBES]
        kinds |= {kind: members for kind, members in largest if len(members) > 1}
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
        [x for x, count in counts.items() if count >= least or _names_a_partner(x)]
        for counts in (heads, tails)
    )
    found_heads, found_tails = (sorted(own, key=len, reverse=True)[:8] for own in common)
    # A word that only some names begin with is part of them, unless it gives a role.
    return [x for x in found_heads if 3 * heads[x] > len(sample) or _names_a_partner(x)], found_tails


def _have_one_shape(listing: Listing, *files: str) -> bool:
    """Compares the files' aspect ratios by their headers. Where those do not tell, it answers True."""
    with contextlib.suppress(Exception):  # Decoders raise many kinds.
        first, second = (
            max(size) / min(size) for size in (open_image(listing.start_of(x)).size for x in files)
        )
        return math.isclose(first, second, rel_tol=0.02)
    return True


def is_label_map_of(path: str, image: str) -> bool:
    """Whether a file is made of a few flat areas, while the image is not, or has more bands."""
    if not has_photo_suffix(path):
        return path.lower().endswith(".npy") and has_photo_suffix(image)
    with contextlib.suppress(Exception):  # A bad file is reported when it is stored.
        is_flat, bands = _look_at(PhotoFile.at(path))
        if is_flat:
            is_image_flat, image_bands = _look_at(PhotoFile.at(image))
            return not is_image_flat or bands < image_bands
    return False


@functools.lru_cache(4 * _MOST_OPENED)
def _look_at(file: PhotoFile) -> tuple[bool, int]:
    """Returns whether a few colours cover an image, all but any soft edges, and how many bands it has."""
    image = open_image(file.read())
    if image.width * image.height > MOST_PIXELS:
        return False, 0
    bands, is_lossy = len(image.getbands()), image.format in ("JPEG", "MPO")
    image.draft(None, (_SMALL_SIDE, _SMALL_SIDE))
    pixels = np.asarray(image)[:: 1 + image.height // _SMALL_SIDE, :: 1 + image.width // _SMALL_SIDE]
    pixels = (pixels.astype(np.int64) + 4) // 8 if is_lossy else pixels.astype(np.int64)
    counts = np.sort(np.unique(np.atleast_3d(pixels) @ (1 << 16) ** np.arange(bands), return_counts=True)[1])
    has_few = not is_lossy and len(counts) <= min(_MOST_LABELS, counts.sum() // 16)
    return has_few or counts[-4:].sum() > 0.85 * counts.sum(), bands
