"""`load` accounts for every file in a folder, so that no data is left out by accident.

If images, tables or annotation files remain after the folder's layout has been applied, `load` raises a
`DataError` that lists them by pattern. Describe them with `files=` or `splits=`, or leave them out with
`ignore=`. A file that you load by its own path, or by a pattern, is read alone, whatever lies beside it.

These files count as left over:

- Images, including types that cannot be read, such as DICOM.
- CSV, Parquet, NumPy, HDF5, Excel and MATLAB files, and archives.
- Text, JSON, XML, YAML and pickle files that have the name of an image, that mention images, or that are
  named for labels, annotations, captions or a split.

These files never do:

- Hidden files, `__MACOSX` and `Thumbs.db`.
- READMEs and the figures that they show, licences, checksums, source code and other notes.
- Sample submissions, and a text file that only lists the names of the class folders.
- An archive whose images are already unpacked in the folder.
- Files of boxes beside the images in class folders, and COCO's files of masks.
"""

import collections
import itertools
import re
import urllib.parse
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from input_pipeline.formats.archive import ARCHIVE_ERRORS, tar_members
from input_pipeline.formats.listing import (
    ARCHIVES,
    SUFFIXES,
    Listing,
    folder_of,
    has_image_suffix,
    name_of,
    stem_of,
    suffix_of,
)
from input_pipeline.formats.split_names import is_split, split_in
from input_pipeline.formats.templates import escaped
from input_pipeline.schema import AmbiguityError

Fix = tuple[str, Mapping[str, Any]]  # A condition, and the arguments of `load` to use if it holds.

# Tables and images that `load` cannot read are data too.
_OTHER_TABLES = "xlsx xls ods mat feather tfrecord sqlite"
_OTHER_IMAGES = "dcm nii nii.gz nrrd mha fits exr psd dng cr2 nef arw tga pbm pnm pfm svs czi"
_DATA_SUFFIXES = (*SUFFIXES, *(f".{suffix}" for suffix in _OTHER_TABLES.split() + _OTHER_IMAGES.split()))
# Files with these suffixes may be annotations or may be harmless, so their names and contents decide.
_NOTE_SUFFIXES = tuple(f".{x}" for x in "txt json xml yaml yml pkl pickle lst list dat caption cls".split())  # noqa: SIM905
_NEVER_DATA = re.compile(
    r"^(readme|licen[cs]e|copying|citation|notice|changelog|requirements|dataset_infos?)([-_. ]|$)"
    r"|^(md5|sha\d+|check)sums?\b|[-_]licen[cs]e(\.txt)?$|submission",
    re.IGNORECASE,
)
_ANNOTATION_NAME = re.compile(r"label|annot|split|folds?\b|truth|caption|instances|keypoints", re.IGNORECASE)
_YOLO_ROW = re.compile(rb"\s*[\w.]+([ \t]+-?[\d.]+(e-?\d+)?){4,}\s*")
_WORD = re.compile(r"""[^\s,;:"'<>\[\]{}/\\]+""")

_NOTES_SAMPLED = 16
_MEMBERS_SAMPLED = 64
_LONGEST_CHANCE_MATCH = 7  # A longer word that equals an image's name is taken to mean that image.
_MAX_PATTERNS_SHOWN = 10
_MIN_PATTERNS_REPLACED = 3  # A wide pattern is used only if it replaces this many narrow ones.


def leftovers(listing: Listing, claimed: Collection[str]) -> list[str]:
    """Returns the images, tables and annotation files that are not `claimed`.

    READMEs and the figures that they show, licences, sample submissions and files of boxes do not count, nor
    does an archive that has been unpacked where it lies.
    """
    found = [file for file in listing.photos if file not in claimed]
    if found:
        shown = _names_in_readmes(listing)
        found = [file for file in found if name_of(file) not in shown]
    notes = collections.defaultdict(list)
    for file in listing.others:
        name = name_of(file).lower()
        if file in claimed or _NEVER_DATA.search(name):
            continue
        if name.endswith(_NOTE_SUFFIXES) or is_split(name):
            notes[folder_of(file), suffix_of(name)].append(file)
        elif name.endswith(_DATA_SUFFIXES) and not _is_unpacked(listing, file):
            found.append(file)
    folder_words = {*_WORD.findall(" ".join(listing.folders).casefold())} if notes else set()
    for files in notes.values():
        sidecars = [file for file in files if stem_of(file).casefold() in listing.stems]
        if not are_boxes(listing, sidecars):
            found += sidecars
        others = sorted({*files} - {*sidecars})
        flagged = [file for file in others[:_NOTES_SAMPLED] if _is_about_images(listing, file, folder_words)]
        found += others if len(flagged) == _NOTES_SAMPLED else flagged
    return found


def are_boxes(listing: Listing, files: Sequence[str]) -> bool:
    """Returns whether most of the first few non-empty files hold Pascal VOC's, YOLO's or KITTI's boxes."""
    texts = (listing.start_of(file, 4096).removeprefix(b"\xef\xbb\xbf").strip() for file in files)
    sample = list(itertools.islice(filter(None, texts), _NOTES_SAMPLED))
    found = [text for text in sample if b"<annotation" in text or _YOLO_ROW.fullmatch(text.splitlines()[0])]
    return 2 * len(found) >= len(sample)


def _names_in_readmes(listing: Listing) -> set[str]:
    readmes = [file for file in listing.others if name_of(file).lower().startswith("readme")][:_NOTES_SAMPLED]
    text = " ".join(listing.start_of(file).decode(errors="replace") for file in readmes)
    return {urllib.parse.unquote(word) for word in re.findall(r"""[^\s"'()<>\[\]/=?]+""", text)}


def _is_unpacked(listing: Listing, file: str) -> bool:
    """Returns whether the file is an archive whose first members are also in the folder."""
    if not file.lower().endswith(ARCHIVES):
        return False
    path = listing.root / file
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as opened:
                names = opened.namelist()
        else:
            names = [member.name for member in itertools.islice(tar_members(path), _MEMBERS_SAMPLED)]
    except (*ARCHIVE_ERRORS, UnicodeError):
        return False
    images = [name for name in names if has_image_suffix(name) and not name_of(name).startswith(".")]
    if not images:
        return {*map(name_of, names)} - {""} <= {*map(name_of, listing.others)}
    return all(stem_of(name).casefold() in listing.stems for name in images[:_MEMBERS_SAMPLED])


def _is_about_images(listing: Listing, file: str, folder_words: set[str]) -> bool:
    """Returns whether a file names some of the images, or is named like annotations or a split list."""
    text = listing.start_of(file).decode(errors="replace").casefold()
    words = _WORD.findall(text)
    lines = [_WORD.findall(line) for line in text.splitlines() if line.strip()]
    names = {word for word in words if not word.isdecimal()}
    if names and names.issubset(folder_words) and len(lines) <= len(folder_words):
        return False  # It only repeats the class folders' names.
    if any(stem_of(word) in listing.stems for word in words if has_image_suffix(word)):
        return True
    if len({word for word in words if len(word) > _LONGEST_CHANCE_MATCH} & listing.stems) > 1:
        return True
    lines_naming_an_image = sum(not listing.stems.isdisjoint(line[:1] + line[-1:]) for line in lines)
    if len(lines) > 1 and lines_naming_an_image > len(lines) / 2:
        return True
    return bool(_ANNOTATION_NAME.search(stem_of(file)) or split_in(stem_of(file)))


def refusal(
    listing: Listing, left: Collection[str], claimed: Collection[str], form: str, fixes: Sequence[Fix] = ()
) -> AmbiguityError:
    """Returns the error for files that are `left` over when the folder is read as `form`."""
    counts = as_patterns(left, claimed)
    lines = [f"Reading {listing.root} as {form} leaves {len(left):,} file(s) unexplained:"]
    lines += [f"{pattern} ({count:,})" for pattern, count in list(counts.items())[:_MAX_PATTERNS_SHOWN]]
    if len(counts) > _MAX_PATTERNS_SHOWN:
        lines.append(f"and {len(counts) - _MAX_PATTERNS_SHOWN:,} more")
    ignore = ("If they are not part of the data", {"ignore": list(counts)})
    return AmbiguityError("\n  ".join(lines), *fixes, ignore)


def as_patterns(files: Collection[str], kept: Collection[str]) -> dict[str, int]:
    """Returns patterns that match all of `files` and none of `kept`, with how many files each matches."""
    kept_folders = {parent for folder in set(map(folder_of, kept)) for parent in _parents(folder.casefold())}
    kept_names = {name_of(folder[:-1]) for folder in kept_folders}
    kept_endings = {ending for name in set(map(name_of, kept)) for ending in _endings(name.casefold())}
    kept_places = {(folder_of(file).casefold(), suffix_of(file).casefold()) for file in kept}

    def patterns_for(file: str) -> Iterable[str]:
        """Yields the patterns that match the file and nothing that is kept, widest first."""
        folder, suffix = folder_of(file), suffix_of(file)
        if unkept := next((x for x in _parents(folder)[1:] if x.casefold() not in kept_folders), None):
            if name_of(unkept[:-1]).casefold() not in kept_names:
                yield f"**/{escaped(name_of(unkept[:-1]))}/**"
            yield f"{escaped(unkept)}**"
            return
        yield from (f"**/*{escaped(x)}" for x in _endings(name_of(file)) if x.casefold() not in kept_endings)
        if suffix and (folder.casefold(), suffix.casefold()) not in kept_places:
            yield f"{escaped(folder)}*{escaped(suffix)}"
        yield escaped(file)

    choices = [list(patterns_for(file)) for file in files]
    replaced = collections.defaultdict(set)  # The narrowest patterns that each pattern would replace.
    for patterns in choices:
        for pattern in patterns:
            replaced[pattern].add(patterns[-1])
    return collections.Counter(
        next((x for x in patterns if len(replaced[x]) >= _MIN_PATTERNS_REPLACED), patterns[-1])
        for patterns in choices
    )


def _parents(folder: str) -> list[str]:
    """Returns "", "a/" and "a/b/" for "a/b/"."""
    return ["", *itertools.accumulate(f"{name}/" for name in folder.split("/")[:-1])]


def _endings(name: str) -> list[str]:
    """Returns ".png" and "_mask.png" for "1_mask.png", or only the suffix if no word comes before it."""
    word = re.search(r"[-_][^\W\d_]+(_\d)?\.[^.]+$", name)
    return [ending for ending in (suffix_of(name), word and word[0]) if ending]
