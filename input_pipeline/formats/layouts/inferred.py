"""Reads a folder as split folders and class folders, where nothing suggests that it is anything else."""

import collections
import itertools
import re
from collections.abc import Collection, Sequence

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.layouts.layout import Layout
from input_pipeline.formats.leftovers import are_boxes
from input_pipeline.formats.listing import Listing, composed, folder_of, name_of, stem_of, suffix_of
from input_pipeline.formats.split_names import (
    STANDARD_SPLITS,
    among_siblings,
    is_split,
    named_splits,
    split_in,
)
from input_pipeline.formats.tables.survey import number_in
from input_pipeline.formats.tables.table import plain
from input_pipeline.formats.templates import escaped

# A lone folder of such a name is there to hold the images, or because other loaders need one.
_CONTAINER = re.compile(
    r"(^|_)(images?|imgs?|photos|data|dataset|all|unknown|unlabell?ed|none|jpegs?|jpegimages)(_|\d|$)"
)
_NO_CLASS = re.compile(r"images?|imgs?|docs?|src|assets|figs|scripts|thumbnails|annotations?|gt|unlabell?ed")
_MAY_BE_SPLIT = re.compile(r"train|extra|query|gallery|pred|predictions?")
BATCH = re.compile(
    r"(batch|part|fold|shard|chunk|(sub|data_?)?set|split|images?|imgs?|folder|dir|data|tile)_?\d+"
)
_CODE = (".py", ".ipynb", ".c", ".cpp", ".js", ".rst", ".html")
_CAPTIONS = (".txt", ".caption")
_FEW_FOLDERS, _CAPTIONS_READ = 20, 16


class NotClassFoldersError(Exception):
    """Its message says what suggests that the folders are something else."""


class Tree:
    """The folders that hold images. A folder's path ends in a slash, and the top is ""."""

    def __init__(self, images: Sequence[str]) -> None:
        self.files = collections.defaultdict[str, list[str]](list)
        for file in images:
            self.files[folder_of(file)].append(file)
        self.children = collections.defaultdict[str, dict[str, int]](dict)  # with their numbers of images
        for folder, files in self.files.items():
            parent = ""
            for name in folder.split("/")[:-1]:
                self.children[parent][name] = self.children[parent].get(name, 0) + len(files)
                parent += f"{name}/"

    def subfolders(self, folder: str) -> list[str]:
        """Returns none if most of the images lie in the folder itself."""
        children = self.children.get(folder, {})
        return sorted(children) if sum(children.values()) >= len(self.files.get(folder, ())) else []

    def unwrapped(self, folder: str, stops: Collection[str] = ()) -> str:
        """Goes past folders that only hold one other, if that leads to several, or to one of `stops`."""
        inner = folder
        while len(children := self.subfolders(inner)) == 1 and composed(children[0]).lower() not in stops:
            inner += f"{children[0]}/"
        return inner if children else folder


def infer(listing: Listing, request: Request) -> Layout:
    """Returns the layout of split and class folders. It may leave files over, which the caller checks.

    Raises:
        NotClassFoldersError: If the folders may be something other than classes.
    """
    tree, given = Tree(listing.images), {composed(name).lower() for name in request.class_names or ()}
    folders = _split_folders(tree, request, given)
    known, templates, splits = given, list[str](), dict[str, Sequence[str]]()
    for split, outer in sorted(folders.items(), key=lambda pair: pair[0] != "train"):
        folder = tree.unwrapped(outer, known)
        classes = tree.subfolders(folder)
        is_lone = len(classes) == 1 and composed(classes[0]).lower() not in known
        is_in_a_split = bool(outer) or is_split(listing.root.name)
        if is_lone and (not is_in_a_split or _only_holds_images(tree, folder)):
            _check_below(tree, folder, classes)
            templates.append(f"{escaped(folder)}**/")
        elif classes:
            if len(classes) > 1 and not {composed(name).lower() for name in classes} <= given:
                _check_classes(listing, tree, folder, classes)
            _check_below(tree, folder, classes)
            templates.append(f"{escaped(folder)}{{label}}/**/")
            known = known or {composed(name).lower() for name in classes}
        else:
            templates.append(escaped(folder))
        splits[split] = [f"{escaped(outer)}**"]
    captions = _caption_suffix(listing)
    files = {"image": [start + ("{name}.*" if captions else "*") for start in templates]}
    if captions:
        files["caption"] = [f"{start}{{name}}{captions}" for start in templates]
    return Layout("a folder of photos", files, {} if list(folders.values()) == [""] else splits)


def _only_holds_images(tree: Tree, folder: str) -> bool:
    """Whether any of the lone folders below this one has a name such as "images", which is no class."""
    while len(children := tree.subfolders(folder)) == 1:
        if _CONTAINER.search(plain(children[0])) or split_in(children[0]):
            return True
        folder += f"{children[0]}/"
    return False


def _split_folders(tree: Tree, request: Request, classes: Collection[str]) -> dict[str, str]:
    """Returns each split's folder. A folder with no split folders in it is all "train"."""
    root = tree.unwrapped("", STANDARD_SPLITS)
    named = {split: own[0].rstrip("*/") + "/" for split, own in request.split_patterns.items()}
    if named and all(folder in tree.children or folder in tree.files for folder in named.values()):
        return named
    children = tree.subfolders(root)
    names = [name for name in among_siblings(children) if name.lower() not in classes]
    if len(children) == 1 and not is_split(children[0]):
        names = []
    # "train" is also a class, of vehicles for example, if it is laid out as its siblings are.
    is_a_class = [name.lower() for name in names] == ["train"] and len(children) > 1
    if not names or (is_a_class and len(tree.subfolders(tree.unwrapped(f"{root}{names[0]}/"))) < 2):
        return {"train": ""}
    splits = named_splits(names)
    if lost := {split_in(name) for name in names} - splits.keys() - {"validation"}:
        rivals = ", ".join(f"{root}{name}/" for name in names if split_in(name) in lost)
        raise NotClassFoldersError(f"has several folders that could be one split: {rivals}")
    return {split: f"{root}{name}/" for split, name in splits.items()}


def _check_classes(listing: Listing, tree: Tree, folder: str, names: Sequence[str]) -> None:
    def refuse(name: str, why: str) -> NotClassFoldersError:
        return NotClassFoldersError(f"has {folder}{name}/, which {why}")

    has_few = len(names) <= _FEW_FOLDERS
    # "gallery" may be a class, but not beside "train" or "query".
    may_be_splits = [name for name in names if _MAY_BE_SPLIT.fullmatch(plain(name))]
    splits = [name for name in may_be_splits if plain(name) != "train"] if len(may_be_splits) > 1 else []
    for name in names:
        if has_few and (_NO_CLASS.fullmatch(plain(name)) or name in splits):
            raise refuse(name, "is not named as a class is")
        if is_split(name) and name.lower() != "train":
            raise refuse(name, "is named as a split is")
    if all(BATCH.fullmatch(plain(name)) for name in names):
        raise refuse(names[0], "is named as a batch of files is")
    starts = tuple(f"{folder}{name}/" for name in names)
    for file in listing.with_suffix(_CODE):
        if has_few and file.startswith(starts) and not name_of(file).lower().startswith("readme"):
            raise refuse(file[len(folder) :].partition("/")[0], f"holds source code such as {name_of(file)}")
    if all(re.fullmatch(r"\d{4,}", name) for name in names):
        stems = [[stem_of(file) for file in tree.files.get(start, ())] for start in starts]
        is_a_series = all(own and re.fullmatch(r"(img)?\d+", own[0]) for own in stems)
        if is_a_series and all(max(own) < min(theirs) for own, theirs in itertools.pairwise(stems)):
            raise refuse(names[0], "holds the first of a numbered series of files, as a shard does")


def _check_below(tree: Tree, folder: str, names: Sequence[str]) -> None:
    """Refuses class folders that have split folders inside, or that all have the same subfolders."""
    for parent, children in tree.children.items():
        splits = among_siblings(list(children)) if parent.startswith(folder) and parent != folder else []
        is_a_vehicle = splits == ["train"] and len(children) > 2
        if splits and not is_a_vehicle:
            raise NotClassFoldersError(f"has {parent}{splits[0]}/, which is named as a split is")
    counts = collections.Counter(
        child for name in names for child in tree.subfolders(tree.unwrapped(f"{folder}{name}/"))
    )
    shared = [child for child, count in counts.items() if count > max(1, len(names) / 2)]
    if len(shared) > 1:
        raise NotClassFoldersError(
            f"has the same subfolders, such as {shared[0]}/ and {shared[1]}/, in {folder}{names[0]}/ and its "
            "siblings"
        )


def _caption_suffix(listing: Listing) -> str:
    """Returns the suffix of the captions that lie beside the images, if there are any."""
    texts = listing.with_suffix(_CAPTIONS)
    stems = {folder_of(file) + stem_of(file) for file in listing.images} if texts else set()
    beside = [file for file in texts if folder_of(file) + stem_of(file) in stems]
    if not beside or are_boxes(listing, beside):
        return ""
    sample = (listing.start_of(file, 256).decode(errors="replace") for file in beside[:_CAPTIONS_READ])
    has_words = any(number_in(word) is None for text in sample for word in re.findall(r"[^\s,;]+", text))
    return suffix_of(beside[0]) if has_words else ""
