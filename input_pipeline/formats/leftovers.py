"""Accounts for every file in a folder: finds those that no format claimed, and describes them by pattern."""

import collections
import itertools
import re
import urllib.parse
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from input_pipeline.formats import listing as patterns
from input_pipeline.formats.archive import DAMAGE, tar_members
from input_pipeline.formats.listing import Listing, folder_of, has_image_suffix, name_of, stem_of, suffix_of
from input_pipeline.formats.split_names import is_split, split_in
from input_pipeline.formats.templates import escaped
from input_pipeline.schema import AmbiguityError

Fix = tuple[str, Mapping[str, Any]]

_TABLES = (*patterns.LISTS, *patterns.PARQUET, *patterns.ARROW, *patterns.ARRAYS)
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".mat", ".feather", ".tfrecord", ".sqlite")
_OTHER_IMAGES = tuple(
    f".{suffix}"
    for suffix in "dcm nii nii.gz nrrd mha fits exr psd dng cr2 nef arw tga pbm pnm pfm svs czi".split()  # noqa: SIM905
)
_NOTES = (
    ".txt",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".pkl",
    ".pickle",
    ".lst",
    ".list",
    ".dat",
    ".caption",
    ".cls",
)
_NEVER_DATA = re.compile(
    r"^(readme|licen[cs]e|copying|citation|notice|changelog|requirements|dataset_infos?)([-_. ]|$)"
    r"|^(md5|sha\d+|check)sums?\b|[-_]licen[cs]e(\.txt)?$|submission",
    re.IGNORECASE,
)
_OF_ANNOTATIONS = re.compile(r"label|annot|split|folds?\b|truth|caption|instances|keypoints", re.IGNORECASE)
_YOLO = re.compile(rb"\s*[\w.]+([ \t]+-?[\d.]+(e-?\d+)?){4,}\s*")
_WORD = re.compile(r"""[^\s,;:"'<>\[\]{}/\\]+""")
_NOTES_READ, _MEMBERS_READ = 16, 64
_LONGEST_BY_CHANCE = 7  # A word of a note that is longer, and is an image's name, means that image.
_MOST_SHOWN, _FEW = 10, 3


def leftovers(listing: Listing, claimed: Collection[str]) -> list[str]:
    """Returns the images, tables and annotation files that are not `claimed`.

    READMEs and the figures that they show, licences, sample submissions and files of boxes do not count, nor
    does an archive that has been unpacked where it lies.
    """
    found = [file for file in listing.photos if file not in claimed]
    if found:
        shown = _shown_in_readmes(listing)
        found = [file for file in found if name_of(file) not in shown]
    notes = collections.defaultdict(list)
    for file in listing.others:
        name = name_of(file).lower()
        if file in claimed or _NEVER_DATA.search(name):
            continue
        if name.endswith(_NOTES) or is_split(name):
            notes[folder_of(file), suffix_of(name)].append(file)
        elif name.endswith(
            (*_TABLES, *_OTHER_TABLES, *_OTHER_IMAGES, *patterns.ARCHIVES)
        ) and not _is_unpacked(listing, file):
            found.append(file)
    folders = {*_WORD.findall(" ".join(listing.folders).casefold())} if notes else set()
    for files in notes.values():
        beside = [file for file in files if stem_of(file).casefold() in listing.stems]
        found += [] if are_boxes(listing, beside) else beside
        others = sorted({*files} - {*beside})
        flagged = [file for file in others[:_NOTES_READ] if _is_about_images(listing, file, folders)]
        found += others if len(flagged) == _NOTES_READ else flagged
    return found


def are_boxes(listing: Listing, files: Sequence[str]) -> bool:
    """Whether the first few that are not empty are Pascal VOC's XML, or YOLO's or KITTI's rows."""
    texts = (listing.start_of(file, 4096).removeprefix(b"\xef\xbb\xbf").strip() for file in files)
    return all(
        b"<annotation" in text or _YOLO.fullmatch(text.splitlines()[0])
        for text in itertools.islice(filter(None, texts), _NOTES_READ)
    )


def _shown_in_readmes(listing: Listing) -> set[str]:
    readmes = [file for file in listing.others if name_of(file).lower().startswith("readme")][:_NOTES_READ]
    text = " ".join(listing.start_of(file).decode(errors="replace") for file in readmes)
    return {urllib.parse.unquote(word) for word in re.findall(r"""[^\s"'()<>\[\]/=?]+""", text)}


def _is_unpacked(listing: Listing, archive: str) -> bool:
    path = listing.root / archive
    if not archive.lower().endswith(patterns.ARCHIVES):
        return False
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as opened:
                names = opened.namelist()
        else:
            names = [member.name for member in itertools.islice(tar_members(path), _MEMBERS_READ)]
    except (*DAMAGE, UnicodeError):
        return False
    images = [name for name in names if has_image_suffix(name) and not name_of(name).startswith(".")]
    if not images:
        return {*map(name_of, names)} - {""} <= {*map(name_of, listing.others)}
    return all(stem_of(name).casefold() in listing.stems for name in images[:_MEMBERS_READ])


def _is_about_images(listing: Listing, file: str, folders: set[str]) -> bool:
    """Whether a note names some of the images, or is named as annotations or a split's list are."""
    text = listing.start_of(file).decode(errors="replace").casefold()
    words, lines = _WORD.findall(text), [_WORD.findall(line) for line in text.splitlines() if line.strip()]
    names = {word for word in words if not word.isdecimal()}
    if names and names.issubset(folders) and len(lines) <= len(folders):
        return False  # It only repeats the class folders' names.
    if any(stem_of(word) in listing.stems for word in words if has_image_suffix(word)):
        return True
    if len({word for word in words if len(word) > _LONGEST_BY_CHANCE} & listing.stems) > 1:
        return True
    if 2 * sum(not listing.stems.isdisjoint(line[:1] + line[-1:]) for line in lines) > len(lines) > 1:
        return True
    return bool(_OF_ANNOTATIONS.search(stem_of(file)) or split_in(stem_of(file)))


def as_patterns(files: Collection[str], kept: Collection[str]) -> dict[str, int]:
    """Returns patterns that match all of `files` and none of `kept`, with how many files each matches."""
    kept_folders = {parent for folder in set(map(folder_of, kept)) for parent in _parents(folder.casefold())}
    kept_names = {name_of(folder[:-1]) for folder in kept_folders}
    kept_endings = {ending for name in set(map(name_of, kept)) for ending in _endings(name.casefold())}
    kept_places = {(folder_of(file).casefold(), suffix_of(file).casefold()) for file in kept}

    def choices(file: str) -> Iterable[str]:
        """Yields the patterns that would do, from the widest to the narrowest."""
        free = next((x for x in _parents(folder_of(file))[1:] if x.casefold() not in kept_folders), None)
        if free:
            if name_of(free[:-1]).casefold() not in kept_names:
                yield f"**/{escaped(name_of(free[:-1]))}/**"
            yield f"{escaped(free)}**"
            return
        yield from (f"**/*{escaped(x)}" for x in _endings(name_of(file)) if x.casefold() not in kept_endings)
        if suffix_of(file) and (folder_of(file).casefold(), suffix_of(file).casefold()) not in kept_places:
            yield f"{escaped(folder_of(file))}*{escaped(suffix_of(file))}"
        yield escaped(file)

    options = [list(choices(file)) for file in files]
    narrower = collections.defaultdict(set)
    for own in options:
        for pattern in own:
            narrower[pattern].add(own[-1])
    # A wide pattern is used only where it saves several narrow ones.
    return collections.Counter(next((x for x in own if len(narrower[x]) >= _FEW), own[-1]) for own in options)


def _parents(folder: str) -> list[str]:
    """Returns "", "a/" and "a/b/" for "a/b/"."""
    return ["", *itertools.accumulate(f"{name}/" for name in folder.split("/")[:-1])]


def _endings(name: str) -> list[str]:
    """Returns ".png", and "_mask.png" if the name ends with such a word."""
    word = re.search(r"[-_][^\W\d_]+(_\d)?\.[^.]+$", name)
    return [ending for ending in (suffix_of(name), word and word[0]) if ending]


def refusal(
    listing: Listing, left: Collection[str], claimed: Collection[str], form: str, fixes: Sequence[Fix] = ()
) -> AmbiguityError:
    """Returns the error for files that are `left` over when the folder is read as `form`."""
    counts = as_patterns(left, claimed)
    lines = "".join(f"\n  {pattern} ({count:,})" for pattern, count in list(counts.items())[:_MOST_SHOWN])
    more = f"\n  and {len(counts) - _MOST_SHOWN:,} more" if len(counts) > _MOST_SHOWN else ""
    return AmbiguityError(
        f"Reading {listing.root} as {form} leaves {len(left):,} file(s) unexplained:{lines}{more}",
        *fixes,
        ("If they are no part of the data", {"ignore": list(counts)}),
    )
