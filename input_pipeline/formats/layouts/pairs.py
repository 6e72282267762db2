"""A folder of images beside a folder of masks loads with no arguments.

```
streets/images/train/001.jpg     streets/train/images/001.jpg     streets/images/001.jpg
streets/masks/train/001.png      streets/train/masks/001.png      streets/masks/001.png
```

Each mask becomes the label map `"segmentation"`, and `class_names` names its classes. If the masks hold
colours or gray levels instead of class numbers, pass `palette`.

These names are recognised, in any letter case:

- The folder of images is `images`, `image`, `imgs`, `img`, `img_dir` or `JPEGImages`.
- The folder of masks is `masks`, `mask`, `segmentations`, `segmentation`, `SegmentationClass`, `labels`,
  `label`, `annotations` or `ann_dir`.
- A mask has its image's name, with any extension. The name can also end in `_mask`, `_seg`, `_segmentation`,
  `_label`, `_labels`, `_gt` or `_L`, or begin with `mask_`, `seg_` or `label_`.

**Sizes.** A mask must have the size of its image, or the same whole multiple of it in every example. A mask
of any other size is a bad file. `store_size` shrinks the masks with their images.

**Subfolders.** The two folders can have matching subfolders. If every split has the same ones, and they are
not named like batches or videos, they could be classes. `load` then raises a `DataError` with a call for each
meaning.
"""

# The layouts above are in published.py. This module detects pairs of images in any other folder, so that
# masks and targets are not mistaken for classes. Files are first sorted into groups, such as all the
# "gt/*_mask.png". A file's key is the part of its name that varies within its group. Two groups pair up if
# their keys match, and one of them holds label maps or is named for a role. Matching keys are not enough.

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
from input_pipeline.images.check import MAX_PIXELS
from input_pipeline.images.decode import open_image

_FILLER = "|".join([*STANDARD_SPLITS, "images?", "imgs?", "maps?", "pixels?", "class"])
_MASK_NAME = re.compile(
    rf"({_FILLER}|_|\d)*(masks?|labels?|annot|annotations?|segs?|segmentations?)({_FILLER}|_|\d)*"
)
_TARGET_NAME = re.compile(
    r"(.*_)?(gts?|ground_?truths?|hr)(_.*)?|(train_?|test_?)?(targets?|outputs?|depths?)\d*"
)
_INPUT_NAME = re.compile(r"(.*_)?lr(_.*)?|(train_?|test_?)?inputs?\d*")
# These (target, input) names are roles only beside each other. clean/ beside dirty/ is a class.
_OPPOSITES = {("high", "low"), ("clean", "noisy"), ("sharp", "blur"), ("sharp", "blurry"), ("mean", "real")}
_OPPOSITES.update(
    itertools.product(("alpha", "matte", "trimap"), ("image", "images", "photo", "photos", "fg"))
)
# A folder with such a name shows that its siblings are classes: beside no_mask/, mask/ is one.
_CLASS_ONLY_NAME = re.compile(r"(^|_)(no|non|not|un|without)_?(mask|label|target)|^(medium|mid|moderate)$")
_SPLIT_WORD = re.compile("train|val|test")
_TRAILING_WORDS = re.compile(r"(?:[-_. ][^\W\d_][^\W_]*)+(?:_\d)?$")
_LEADING_WORD = re.compile(r"[^\W\d_]+[-_. ]?(?=.)")
_NUMBER = re.compile(r"\d+")
_MAX_FOLDERS = 64
_MAX_GROUPS_PER_FOLDER = 8
_MAX_PAIRS_OPENED = 256
_MAX_MASK_COLORS = 64
_NAMES_SAMPLED = 256
_KEYS_SAMPLED = 8
_THUMBNAIL_SIDE = 256

# Each group's files by their keys. A group is identified by its folders and the fixed parts of its names.
Groups = dict[tuple[str, ...], dict[str, str]]


class Pair(NamedTuple):
    """One example from two groups of files that pair up.

    Attributes:
        image: An image.
        partner: The file that is paired with it.
        key: The part of their names that they share.
        is_mask: Whether the paired file is a label map, and not another image.
    """

    image: str
    partner: str
    key: str
    is_mask: bool


def find_pairs(listing: Listing) -> Iterator[Pair]:
    """Yields one example for every two groups of a folder's images that pair up."""
    folders = _sample_folders(listing.images)
    names = (plain(name) for folder in folders for name in folder.split("/"))
    trust_names = not any(map(_CLASS_ONLY_NAME.search, names))
    pairs = _pairs_among(_group_by_affixes(folders), listing, trust_names)
    if first := next(pairs, None):
        return itertools.chain([first], pairs)
    return _pairs_among(_group_by_numbers(folders), listing, trust_names)


def _pairs_among(groups: Groups, listing: Listing, trust_names: bool) -> Iterator[Pair]:
    """Tries each group as the targets of each other group. With `trust_names`, a name can give a role."""
    opened = 0
    for (target_group, targets), (image_group, images) in itertools.permutations(groups.items(), 2):
        keys = list(itertools.islice(targets, _KEYS_SAMPLED))
        shared = [key for key in keys if key in images]
        if not shared or 2 * len(shared) < min(len(keys), len(images)):
            continue
        target_names = [plain(name) for name in target_group if name not in image_group]
        image_names = [plain(name) for name in image_group if name not in target_group]
        target_splits = set(_SPLIT_WORD.findall(" ".join(target_names)))
        image_splits = set(_SPLIT_WORD.findall(" ".join(image_names)))
        if target_splits and image_splits and target_splits != image_splits:
            continue
        has_role = trust_names and (
            any(map(_is_named_target, target_names))
            or any(map(_INPUT_NAME.fullmatch, image_names))
            or not _OPPOSITES.isdisjoint(itertools.product(target_names, image_names))
        )
        target, image = targets[shared[0]], images[shared[0]]
        if not has_role:
            opened += 1
            if opened > _MAX_PAIRS_OPENED or not _have_same_aspect(listing, target, image):
                continue
        is_mask = all(is_label_map_of(listing.path(targets[k]), listing.path(images[k])) for k in shared[:3])
        if is_mask or (has_role and not is_label_map_of(listing.path(image), listing.path(target))):
            shorter, longer = sorted([stem_of(target), stem_of(image)], key=len)
            key = shorter if shorter in longer else shared[0]
            yield Pair(image, target, key, is_mask or any(map(_is_named_mask, target_names)))


def _is_named_mask(name: str) -> bool:
    return bool(_MASK_NAME.fullmatch(name[:32]))


def _is_named_target(name: str) -> bool:
    """Returns whether a folder's name, or an affix, says that its files are masks or other targets."""
    return _is_named_mask(plain(name)) or bool(_TARGET_NAME.fullmatch(plain(name)[:32]))


def _sample_folders(files: Sequence[str]) -> dict[str, list[str]]:
    """Returns the files of a limited number of folders, spread over as many top-level folders as possible."""
    folders = collections.defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(file)
    by_top_level = collections.defaultdict(list)
    for folder in sorted(folders):
        by_top_level[folder.partition("/")[0]].append(folder)
    quota = max(_MAX_FOLDERS // len(by_top_level), 4)
    chosen = [folder for group in by_top_level.values() for folder in group[:quota]]
    return {folder: folders[folder] for folder in chosen[:_MAX_FOLDERS]}


def _group_by_affixes(folders: Mapping[str, Sequence[str]]) -> Groups:
    """Groups files by their folders and by the words that begin and end their names, as in a_mask.png."""
    groups: Groups = collections.defaultdict(dict)
    for folder, files in folders.items():
        stems = list(map(stem_of, files))
        heads, tails = _common_affixes(stems)
        for file, stem in zip(files, stems, strict=True):
            tail = next((word for word in tails if stem.endswith(word) and stem != word), "")
            head = next(
                (word for word in heads if stem.startswith(word) and len(word + tail) < len(stem)), ""
            )
            key = stem[len(head) : len(stem) - len(tail)]
            groups[*folder.split("/")[:-1], head, tail, suffix_of(file).lower()][key] = file
    return groups


def _common_affixes(stems: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words that many of a folder's names begin with, and those they end with, longest first."""
    step = 1 + len(stems) // _NAMES_SAMPLED
    sample = [stem for start in range(0, len(stems), 4 * step) for stem in stems[start : start + 4]]
    heads = collections.Counter(match[0] for match in map(_LEADING_WORD.match, sample) if match)
    tails = collections.Counter[str]()
    for stem in sample:
        if match := _TRAILING_WORDS.search(stem[-64:]):
            tails.update(match[0][mark.start() :] for mark in re.finditer(r"[-_. ](?=\D)", match[0]))
    min_count = max(2, len(sample) // 8)

    def common(counts: Mapping[str, int]) -> list[str]:
        words = [word for word, count in counts.items() if count >= min_count or _is_named_target(word)]
        return sorted(words, key=len, reverse=True)[:8]

    # A word that only some names begin with is part of their keys, unless it gives a role.
    usual_heads = [word for word in common(heads) if 3 * heads[word] > len(sample) or _is_named_target(word)]
    return usual_heads, common(tails)


def _group_by_numbers(folders: Mapping[str, Sequence[str]]) -> Groups:
    """Groups each folder's first files by their names without the numbers, as for case_7_0000.png."""
    groups: Groups = {}
    for folder, files in folders.items():
        in_folder: Groups = collections.defaultdict(dict)
        for file in files[:_NAMES_SAMPLED]:
            if number := _NUMBER.search(stem_of(file)):
                in_folder[*folder.split("/")[:-1], _NUMBER.sub("#", name_of(file))][number[0]] = file
        largest = sorted(in_folder.items(), key=lambda item: -len(item[1]))[:_MAX_GROUPS_PER_FOLDER]
        groups |= {group: members for group, members in largest if len(members) > 1}
    return groups


def _have_same_aspect(listing: Listing, *files: str) -> bool:
    """Returns whether two images have the same aspect ratio, or True if their headers cannot be read."""
    with contextlib.suppress(Exception):  # Decoders raise many types of error.
        sizes = [open_image(listing.start_of(file)).size for file in files]
        first, second = (max(size) / min(size) for size in sizes)
        return math.isclose(first, second, rel_tol=0.02)
    return True


def is_label_map_of(path: str, image: str) -> bool:
    """Returns whether the file at `path` looks like a label map of `image`.

    It does if it consists of a few flat areas, while the image does not or has more channels. A .npy file
    beside an encoded image does too.
    """
    if not has_photo_suffix(path):
        return path.lower().endswith(".npy") and has_photo_suffix(image)
    with contextlib.suppress(Exception):  # A bad file is reported when it is stored.
        is_flat, channels = _flatness_and_channels(PhotoFile.at(path))
        if is_flat:
            is_image_flat, image_channels = _flatness_and_channels(PhotoFile.at(image))
            return not is_image_flat or channels < image_channels
    return False


@functools.lru_cache(4 * _MAX_PAIRS_OPENED)
def _flatness_and_channels(file: PhotoFile) -> tuple[bool, int]:
    """Returns whether a few colours cover an image, apart from any soft edges, and its number of channels."""
    image = open_image(file.read())
    if image.width * image.height > MAX_PIXELS:
        return False, 0
    channels = len(image.getbands())
    is_lossy = image.format in ("JPEG", "MPO")
    image.draft(None, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    pixels = np.asarray(image)[:: 1 + image.height // _THUMBNAIL_SIDE, :: 1 + image.width // _THUMBNAIL_SIDE]
    pixels = (pixels.astype(np.int64) + 4) // 8 if is_lossy else pixels.astype(np.int64)
    colors = np.atleast_3d(pixels) @ (1 << 16) ** np.arange(channels)  # One integer for each pixel.
    counts = np.sort(np.unique(colors, return_counts=True)[1])
    has_few_colors = not is_lossy and len(counts) <= min(_MAX_MASK_COLORS, counts.sum() // 16)
    return has_few_colors or counts[-4:].sum() > 0.85 * counts.sum(), channels
