"""A `datasets.Dataset` as an object whose examples have "image" and "label". That package is not imported."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.base.schema import Rows
from input_pipeline.photos.whole import file_pixels


def is_dataset(obj: Any) -> bool:
    """One with a transform of the user's may give anything, whatever its features say."""
    is_theirs = any(each.__module__ == "datasets.arrow_dataset" for each in type(obj).__mro__)
    return is_theirs and obj.format["type"] != "custom"


class HuggingFace:
    """`image` and `label` name its columns, where they are not evident."""

    def __init__(
        self, dataset: Any, image: str | None, label: str | None, *, keep_depth: bool = False
    ) -> None:
        features, self._keep_depth = dataset.features, keep_depth
        self.image = _column(features, "image", image, "Image")
        self._label = _column(features, "label", label, "ClassLabel")
        self.class_names: Sequence[str] | None = getattr(features.get(self._label), "names", None)
        self._feature = features.get(self.image)
        if keep_depth and hasattr(self._feature, "decode"):  # Pillow would lose some
            dataset = dataset.cast_column(self.image, type(self._feature)(decode=False))
        self._dataset = dataset.remove_columns("label") if label == "" and "label" in features else dataset
        self._was_named = {"image": image is not None, "label": label is not None}

    def digested_columns(self, ids: Sequence[int], *, are_photos: bool) -> tuple[list[str], Rows]:
        """Returns the fields that a digest leaves out, and the columns that it hashes in their place.

        Saved positions hold the digest, in which a column that we chose counts under its own name.
        """
        left_out = ["label"] if not self._was_named["label"] and self._label not in (None, "label") else []
        if self._was_named["image"] or self.image in (None, "image") or are_photos:
            return left_out, {}
        images = [np.asarray(self._dataset[index][self.image]) for index in ids]
        if len({image.shape for image in images}) > 1 or not images[0].shape:
            return left_out, {}
        return [*left_out, "image"], {str(self.image): np.stack(images)}

    def without_images(self) -> "HuggingFace":
        """It reads the other columns and decodes nothing."""
        if self.image is None or self._dataset.num_columns == 1:
            return self
        return HuggingFace(self._dataset.remove_columns(self.image), "", self._label or "")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._renamed(self._dataset[index])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return list(map(self._renamed, self._dataset.__getitems__(indices)))

    def _renamed(self, example: dict[str, Any]) -> dict[str, Any]:
        if self.image:
            example["image"] = self._pixels_or_file(example[self.image])
            if self.image != "image":
                del example[self.image]
        return example | ({"label": example[self._label]} if self._label else {})

    def _pixels_or_file(self, image: Any) -> Any:
        if type(self._feature).__name__ in ("Array2D", "Array3D"):  # they come as Python's numbers
            return np.asarray(image, self._feature.dtype)
        if not isinstance(image, Mapping):
            return image
        data = image["bytes"] or Path(image["path"]).read_bytes()
        try:
            return file_pixels(data, keep_depth=True, use_exif=True) if self._keep_depth else data
        except ValueError as error:
            raise DataError(f"Cannot decode an image: {error}. Mend or remove it.") from None


def _column(features: Mapping[str, Any], role: str, given: str | None, kind: str) -> str | None:
    if given and given not in features:
        if not (alike := [name for name in features if name.casefold() == given.casefold()]):
            raise unknown_name(f"{role} column", given, features)
        return alike[0]
    if given is not None or role in features:
        return role if given is None else given or None
    fitting = [name for name, feature in features.items() if type(feature).__name__ == kind]
    if len(fitting) > 1:
        raise DataError(
            f'Any of {", ".join(fitting)} could be the {role}. Pass {role}=, or {role}="" for none.'
        )
    return fitting[0] if len(fitting) == 1 else None
