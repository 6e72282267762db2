"""Folders of images and of masks, matched by name. Split folders may lie above them, or in them."""

import collections
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import Role
from input_pipeline.datasets import folder_layout as layout
from input_pipeline.datasets import folder_tree as tree
from input_pipeline.datasets.dataset import Dataset, Request, say_understood
from input_pipeline.datasets.image_contents import file_contents
from input_pipeline.datasets.mask_samples import study
from input_pipeline.datasets.photo_files import PhotoFile, stamps_of
from input_pipeline.datasets.split_words import spelt
from input_pipeline.datasets.tfds.order import tfds_order
from input_pipeline.sources.roles import SEGMENTATION
from input_pipeline.sources.source import Source
from input_pipeline.stores.contents import Contents, Input

# The likeliest first.
_IMAGES = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASKS = (
    "masks",
    "mask",
    "segmentations",
    "segmentation",
    "segmentationclass",
    "labels",
    "annotations",
    "ann_dir",
)
_TRIMMINGS = re.compile(r"^(mask|seg|label)[-_ ]|[-_ .](mask|seg|segmentation|labels?|gt|l)$")

_log = logging.getLogger(__name__)

Pair = tuple[Path, Path | None]  # a split's images, and its masks if it has any


def recognise(request: Request) -> Dataset | None:
    if not (request.path and request.path.is_dir()) or buckets.address_of(request.path):
        return None
    images, masks = _pair_in(layout.unwrapped(request.path))
    if masks:
        by_split = layout.split_folders(masks)
        pairs = {
            split: (folder, by_split.get(split)) for split, folder in layout.split_folders(images).items()
        }
        if len(by_split) == 1 and masks in by_split.values():  # one folder for all splits
            pairs = {split: (folder, masks) for split, (folder, _) in pairs.items()}
    else:
        pairs = {split: _pair_in(folder) for split, folder in layout.split_folders(request.path).items()}
    return MaskFolder(request.path, pairs, request) if any(masks for _, masks in pairs.values()) else None


def _pair_in(folder: Path) -> Pair:
    children = {name.lower(): path for name, path in tree.subfolders(folder).items()}
    images, masks = (
        next((children[x] for x in names if x in children and tree.holds_photos(children[x])), None)
        for names in (_IMAGES, _MASKS)
    )
    return (images, masks) if images else (folder, None)


class MaskFolder(Dataset):
    takes_class_names = True

    def __init__(self, root: Path, pairs: dict[str, Pair], request: Request) -> None:
        self._root, self._pairs, self._request = root, pairs, request
        self.splits = list(pairs)
        self.aliases = {spelt(images.name): split for split, (images, _) in pairs.items()}
        given = [name for name, role in request.roles.items() if role is Role.LABEL_MAP]
        self._field = given[0] if len(given) == 1 and given != ["mask"] else SEGMENTATION

    def open(self, split: str, request: Request) -> Source:
        identity = ["masks", str(self._root), request.file_options.identity, request.class_names, self._field]
        listing = functools.partial(self._list, split)
        return request.prepare(self._root.name, split, identity, fetch=listing, check=request.check_input)

    def _list(self, split: str) -> Input:
        (folder, mask_folder), names = self._pairs[split], self._request.class_names
        paths, masks = tree.photos_under(folder), tree.photos_under(mask_folder) if mask_folder else []
        files, mask_files = list(map(PhotoFile.at, paths)), {mask: PhotoFile.at(mask) for mask in masks}
        if not files:
            raise DataError(f"{folder} holds no photos. Put those of the split {split} in it.")

        def read() -> Contents:
            options, rows = (
                self._request.file_options,
                tfds_order(split, (ascii(_key(x, folder)) for x in paths)),
            )
            if not mask_folder:
                _log.warning("%s has no folder of masks, so it has only images.", folder)
                return file_contents([files[row] for row in rows], options, origin=str(folder))
            say_understood(self._root, "images and masks", self.splits, str(folder), mask_folder, None)
            partners = self._matched(paths, folder, mask_files, mask_folder)
            return file_contents(
                [files[row]._replace(partners=(partners[row],)) for row in rows],
                options,
                origin=str(folder),
                label_names={self._field: names} if names else {},
                roles={self._field: Role.LABEL_MAP},
            )

        return Input(digest_of(stamps_of([*files, *mask_files.values()])), read)

    def _matched(
        self, paths: Sequence[str], folder: Path, masks: Mapping[str, PhotoFile], mask_folder: Path
    ) -> list[PhotoFile]:
        """By their paths in the folders, or else by a name that only one image has."""
        ways = [collections.defaultdict[str, list[str]](list) for _ in range(4)]
        for mask in masks:
            for way, key in zip(ways, _keys(mask, mask_folder), strict=True):
                way[key].append(mask)
        sharers = [images for images, own in self._pairs.values() if own == mask_folder]
        names = collections.Counter(_keys(x, own)[2] for own in sharers for x in tree.photos_under(own))
        partners, is_black_and_white = [], self._is_black_and_white
        for path in paths:
            whole, _, name, _ = _keys(path, folder)
            keys = [whole, whole, name, name]
            if names[name] != 1:  # a namesake's mask must not be taken
                keys = keys[:2] if len(sharers) == 1 else []
            found = next(filter(None, map(dict.get, ways, keys)), [])
            if len(found) == 1:
                partners.append(masks[found[0]]._replace(is_black_and_white=is_black_and_white))
            else:
                fault = (
                    f"its mask could be {' or '.join(found[:3])}"
                    if found
                    else f"it has no mask of its own in {mask_folder}"
                )
                partners.append(PhotoFile(path, 0, fault=fault))
        if len(sharers) == 1 and (unused := sorted({*masks} - {each.path for each in partners})):
            _log.warning("Left out %d mask(s) that are no image's, such as %s", len(unused), unused[0])
        return partners

    @functools.cached_property
    def _is_black_and_white(self) -> bool:
        folders = dict.fromkeys(folder for _, folder in self._pairs.values() if folder)
        return study(map(tree.photos_under, folders), self._request.options)


def _key(path: str, folder: Path) -> str:
    return tree.composed(Path(path).relative_to(folder).with_suffix("").as_posix()).casefold()


def _keys(path: str, folder: Path) -> tuple[str, str, str, str]:
    """Its place and its name, each as it is and without a word like "mask"."""
    parents, slash, name = (key := _key(path, folder)).rpartition("/")
    return key, parents + slash + (trimmed := _TRIMMINGS.sub("", name)), name, trimmed
