"""A folder with a subfolder of images for each class loads with no arguments.

| Paths | Result |
|---|---|
| `photos/train/cat/*.jpg`, `photos/val/cat/*.jpg` | Splits and labels |
| `photos/cat/*.jpg` | Labels. Every example is in `train` |
| `photos/*.jpg` | No labels. Every example is in `train` |

**Classes.** The classes are those of the train split, sorted by name, unless you pass `class_names`. Every
split numbers them in the same way, and so does a `test/` folder that you load by its own path. If the folders
are named with numbers, such as `0` to `11` or `01` to `05`, each number is its label. If that would leave
more than 1,000 labels unused, the classes are numbered from 0 instead. Names that differ only in how Unicode
encodes their accents are one class.

**Order.** The examples are ordered by a hash of their file names, so a slice such as `train[:10%]` mixes the
classes. Images in `.npy` files are ordered by name.

**Captions.** A UTF-8 file such as `0.txt` or `0.caption` beside `0.png` gives the field `"caption"`, unless
those files hold only numbers. The caption is the file's whole text, and is empty for an image without a file.
With `caption_lines=True`, it is a tuple with a caption for each line.

**Special cases.**

- A class folder can have subfolders. Symbolic links are followed.
- A wrapper folder that holds only one other folder is skipped, at the top or as in `seg_train/seg_train/`.
- `train/` is a class if it holds images directly and lies beside other classes, such as `bus/` and `car/`.
- A single folder gives no labels, unless `class_names` contains its name. Inside a split folder, this applies
  only to names such as `images/` or `unknown/`. Recipes do not evaluate on a split without labels.
- ImageNet's images get their labels from their file names if they are not in class folders, as in the copies
  from Kaggle and Hugging Face.
- A Hugging Face `README.md` with `configs` gives the splits.

**Folders that may not be classes.** In these cases, `load` raises a `DataError` with the calls that would
load the folder:

- The images in one folder are label maps of those in another, or files pair up across folders with names such
  as `input`, `target`, `gt`, `mask` or `label`. Matching file names alone, as in `cat/0.png` and `dog/0.png`,
  are fine.
- The folders have the same subfolders or contain split folders, or most file names contain a split.
- A folder has a name such as `doc`, `images`, `batch1` or `test`, or `query` lies beside `gallery`.
- A folder holds source code, or the folders hold one numbered series of files, as shards do.
"""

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
    is_split,
    named_splits,
    split_in,
    split_names_among,
)
from input_pipeline.formats.tables.summary import parse_number
from input_pipeline.formats.tables.table import plain
from input_pipeline.formats.templates import escaped

# A folder with such a name holds one batch of a large set of files, and is not a class.
BATCH = re.compile(
    r"(batch|part|fold|shard|chunk|(sub|data_?)?set|split|images?|imgs?|folder|dir|data|tile)_?\d+"
)
# A lone folder with such a name is there only to hold the images, or because other loaders need a folder.
_CONTAINER_NAME = re.compile(
    r"(^|_)(images?|imgs?|photos|data|dataset|all|unknown|unlabell?ed|none|jpegs?|jpegimages)(_|\d|$)"
)
_NON_CLASS_NAME = re.compile(
    r"images?|imgs?|docs?|src|assets|figs|scripts|thumbnails|annotations?|gt|unlabell?ed"
)
_POSSIBLE_SPLIT_NAME = re.compile(r"train|extra|query|gallery|pred|predictions?")
_CODE_SUFFIXES = (".py", ".ipynb", ".c", ".cpp", ".js", ".rst", ".html")
_CAPTION_SUFFIXES = (".txt", ".caption")
_FEW_FOLDERS = 20  # Among more folders than this, one odd name or source file proves nothing.
_CAPTIONS_SAMPLED = 16


class NotClassFoldersError(Exception):
    """The folders may not be classes. The message gives the evidence, and follows the root folder's name."""


class FolderTree:
    """The tree of the folders that hold images. A folder's path ends in a slash, and the root is "".

    Attributes:
        files: The images that lie directly in each folder.
        children: The names of each folder's subfolders, with the number of images below each.
    """

    def __init__(self, images: Sequence[str]) -> None:
        self.files = collections.defaultdict[str, list[str]](list)
        for file in images:
            self.files[folder_of(file)].append(file)
        self.children = collections.defaultdict[str, dict[str, int]](dict)
        for folder, files in self.files.items():
            parent = ""
            for name in folder.split("/")[:-1]:
                self.children[parent][name] = self.children[parent].get(name, 0) + len(files)
                parent += f"{name}/"

    def subfolders(self, folder: str) -> list[str]:
        """Returns the names of a folder's subfolders, or [] if most of its images lie directly in it."""
        children = self.children.get(folder, {})
        return sorted(children) if sum(children.values()) >= len(self.files.get(folder, ())) else []

    def skip_wrappers(self, folder: str, stops: Collection[str] = ()) -> str:
        """Descends through folders that hold only one other folder.

        Returns:
            The first folder that has several subfolders, or one whose name is in `stops`. If there is no such
            folder, it returns `folder` itself.
        """
        inner = folder
        while len(children := self.subfolders(inner)) == 1 and _class_key(children[0]) not in stops:
            inner += f"{children[0]}/"
        return inner if children else folder


def infer(listing: Listing, request: Request) -> Layout:
    """Returns the layout of split and class folders. It may leave files over, which the caller must check.

    Raises:
        NotClassFoldersError: If the folders may be something other than classes.
    """
    tree = FolderTree(listing.images)
    given_classes = set(map(_class_key, request.class_names or ()))
    known_classes = given_classes
    split_folders = _split_folders(tree, request, given_classes)
    prefixes: list[str] = []  # Each split's template, up to the file's name.
    splits: dict[str, Sequence[str]] = {}
    for split in sorted(split_folders, key=lambda split: split != "train"):
        split_folder = split_folders[split]
        folder = tree.skip_wrappers(split_folder, known_classes)
        classes = tree.subfolders(folder)
        is_lone = len(classes) == 1 and _class_key(classes[0]) not in known_classes
        is_in_split = bool(split_folder) or is_split(listing.root.name)
        if is_lone and (not is_in_split or _leads_to_container(tree, folder)):
            _check_subfolders(tree, folder, classes)
            prefixes.append(f"{escaped(folder)}**/")
        elif classes:
            if len(classes) > 1 and not given_classes.issuperset(map(_class_key, classes)):
                _check_class_folders(listing, tree, folder, classes)
            _check_subfolders(tree, folder, classes)
            prefixes.append(f"{escaped(folder)}{{label}}/**/")
            known_classes = known_classes or set(map(_class_key, classes))
        else:
            prefixes.append(escaped(folder))
        splits[split] = [f"{escaped(split_folder)}**"]
    caption_suffix = _caption_suffix(listing)
    files = {"image": [prefix + ("{name}.*" if caption_suffix else "*") for prefix in prefixes]}
    if caption_suffix:
        files["caption"] = [f"{prefix}{{name}}{caption_suffix}" for prefix in prefixes]
    return Layout("a folder of photos", files, {} if list(split_folders.values()) == [""] else splits)


def _class_key(name: str) -> str:
    return composed(name).lower()


def _leads_to_container(tree: FolderTree, folder: str) -> bool:
    """Returns whether any lone folder below this one has a name, such as "images", that is not a class's."""
    while len(children := tree.subfolders(folder)) == 1:
        if _CONTAINER_NAME.search(plain(children[0])) or split_in(children[0]):
            return True
        folder += f"{children[0]}/"
    return False


def _split_folders(tree: FolderTree, request: Request, classes: Collection[str]) -> dict[str, str]:
    """Returns each split's folder. If there are no split folders, the whole tree is "train"."""
    given = {split: patterns[0].rstrip("*/") + "/" for split, patterns in request.split_patterns.items()}
    if given and all(folder in tree.children or folder in tree.files for folder in given.values()):
        return given
    root = tree.skip_wrappers("", STANDARD_SPLITS)
    children = tree.subfolders(root)
    names = [name for name in split_names_among(children) if name.lower() not in classes]
    if not names or (len(children) == 1 and not is_split(children[0])):
        return {"train": ""}
    # "train" may also be a class, such as a vehicle, if it has no class folders of its own.
    may_be_class = [name.lower() for name in names] == ["train"] and len(children) > 1
    if may_be_class and len(tree.subfolders(tree.skip_wrappers(f"{root}{names[0]}/"))) < 2:
        return {"train": ""}
    splits = named_splits(names)
    if contested := {split_in(name) for name in names} - splits.keys() - {"validation"}:
        folders = ", ".join(f"{root}{name}/" for name in names if split_in(name) in contested)
        raise NotClassFoldersError(f"has several folders that could be one split: {folders}")
    return {split: f"{root}{name}/" for split, name in splits.items()}


def _check_class_folders(listing: Listing, tree: FolderTree, folder: str, names: Sequence[str]) -> None:
    """Raises a NotClassFoldersError if the names or files of these subfolders are unlike a class's."""

    def error(name: str, reason: str) -> NotClassFoldersError:
        return NotClassFoldersError(f"has {folder}{name}/, which {reason}")

    has_few = len(names) <= _FEW_FOLDERS
    # "gallery" may be a class, but not beside "train" or "query".
    possible_splits = [name for name in names if _POSSIBLE_SPLIT_NAME.fullmatch(plain(name))]
    splits = [name for name in possible_splits if plain(name) != "train"] if len(possible_splits) > 1 else []
    for name in names:
        if has_few and (_NON_CLASS_NAME.fullmatch(plain(name)) or name in splits):
            raise error(name, "is not named like a class")
        if is_split(name) and name.lower() != "train":
            raise error(name, "is named like a split")
    if all(BATCH.fullmatch(plain(name)) for name in names):
        raise error(names[0], "is named like a batch of files")
    paths = tuple(f"{folder}{name}/" for name in names)
    for file in listing.with_suffix(_CODE_SUFFIXES):
        if has_few and file.startswith(paths) and not name_of(file).lower().startswith("readme"):
            raise error(file.removeprefix(folder).split("/")[0], f"holds source code such as {name_of(file)}")
    if all(re.fullmatch(r"\d{4,}", name) for name in names):
        stems = [[stem_of(file) for file in tree.files.get(path, ())] for path in paths]
        are_numbered = all(group and re.fullmatch(r"(img)?\d+", group[0]) for group in stems)
        if are_numbered and all(max(earlier) < min(later) for earlier, later in itertools.pairwise(stems)):
            raise error(names[0], "holds the start of a numbered series of files, as a shard does")


def _check_subfolders(tree: FolderTree, folder: str, names: Sequence[str]) -> None:
    """Raises a NotClassFoldersError if class folders hold split folders, or mostly the same subfolders."""
    for parent, children in tree.children.items():
        splits = split_names_among(list(children)) if parent.startswith(folder) and parent != folder else []
        is_train_a_class = splits == ["train"] and len(children) > 2
        if splits and not is_train_a_class:
            raise NotClassFoldersError(f"has {parent}{splits[0]}/, which is named like a split")
    counts = collections.Counter(
        child for name in names for child in tree.subfolders(tree.skip_wrappers(f"{folder}{name}/"))
    )
    shared = [child for child, count in counts.items() if count > max(1, len(names) / 2)]
    if len(shared) > 1:
        raise NotClassFoldersError(
            f"has the same subfolders, such as {shared[0]}/ and {shared[1]}/, in {folder}{names[0]}/ and its "
            "siblings"
        )


def _caption_suffix(listing: Listing) -> str:
    """Returns the suffix of the caption files that lie beside the images, or "" if there are none."""
    texts = listing.with_suffix(_CAPTION_SUFFIXES)
    stems = {folder_of(file) + stem_of(file) for file in listing.images} if texts else set()
    sidecars = [file for file in texts if folder_of(file) + stem_of(file) in stems]
    if not sidecars or are_boxes(listing, sidecars):
        return ""
    sample = (listing.start_of(file, 256).decode(errors="replace") for file in sidecars[:_CAPTIONS_SAMPLED])
    has_words = any(parse_number(token) is None for text in sample for token in re.findall(r"[^\s,;]+", text))
    return suffix_of(sidecars[0]) if has_words else ""
