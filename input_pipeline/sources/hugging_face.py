"""A `datasets.Dataset` as an object whose examples have "image" and "label". That package is not imported."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.base.errors import unknown_name
from input_pipeline.sources.object_images import UprightFile

_log = logging.getLogger(__name__)


def is_dataset(obj: Any) -> bool:
    """One with a transform of the user's may give anything, whatever its features say."""
    is_theirs = any(each.__module__ == "datasets.arrow_dataset" for each in type(obj).__mro__)
    return is_theirs and obj.format["type"] != "custom"


class HuggingFace:
    """`image` and `label` name its columns, where they are not evident."""

    def __init__(self, dataset: Any, image: str | None, label: str | None) -> None:
        self._dataset, features = dataset, dataset.features
        self._image = _column(features, "image", image, "Image")
        self._label = _column(features, "label", label, "ClassLabel")
        self.class_names: Sequence[str] | None = getattr(features.get(self._label), "names", None)

    def without_images(self) -> "HuggingFace":
        """It reads the other columns and decodes nothing."""
        if self._image is None or self._dataset.num_columns == 1:
            return self
        return HuggingFace(self._dataset.remove_columns(self._image), None, self._label)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._renamed(self._dataset[index])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return list(map(self._renamed, self._dataset.__getitems__(indices)))

    def _renamed(self, example: dict[str, Any]) -> dict[str, Any]:
        if self._image and self._image != "image":
            example["image"] = example.pop(self._image)
        if isinstance(file := example.get("image"), Mapping):  # it is not decoded
            example["image"] = UprightFile(file["bytes"] or Path(file["path"]).read_bytes())
        return example | ({"label": example[self._label]} if self._label else {})


def _column(features: Mapping[str, Any], role: str, given: str | None, kind: str) -> str | None:
    if given is not None and given not in features:
        raise unknown_name(f"{role} column", given, features)
    if given or role in features:
        return given or role
    fitting = [name for name, feature in features.items() if type(feature).__name__ == kind]
    if len(fitting) > 1:
        _log.warning("Any of %s could be the %s, so none is. Pass %s=.", ", ".join(fitting), role, role)
    return fitting[0] if len(fitting) == 1 else None
