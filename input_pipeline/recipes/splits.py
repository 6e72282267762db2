"""Every recipe calls `split_sources` to turn its first argument into a source for each split.

| The data | `train` | `validation` | `test` |
|---|---|---|---|
| CIFAR or MNIST | `train[:90%]` | `train[90%:]` | `test` |
| `imagenet2012` | `train[:99%]` | `train[99%:]` | `validation` |
| One source that is a named or generated data set, in order | `[:80%]` | `[80%:90%]` | `[90%:]` |
| Any other single source | 80% of each class | 10% | 10% |
| A folder, a table or a store | Its own | Its own, if it has one | Its own; otherwise see below |
| A TFDS name with only `train` and `test` | `train[:90%]` | `train[90%:]` | `test` |
| Any other TFDS name | Its own | Its own, if it has one | Its own; otherwise see below |
| A dict of sources | As given | As given | As given |

If the data has no test split, its validation split is used as `test` too. If it has neither, 20% of each
class is held out of `train`. A held-out split with no labels counts as missing, unless `train` has no labels
either.

**How examples are held out.** When a recipe holds out a fraction of each class, it follows these rules:

- The held-out split gets that fraction of every class, and of every part of a `concat`. It gets at least one
  example of each class that can spare one. Examples with no label stay in `train`.
- The examples are chosen by a hash: of the file names in a folder of images, and otherwise of the images
  themselves. With `hold_out="last"`, the last examples of each class are taken instead. A TFDS name always
  uses its last examples.
- Identical images stay on the same side, and so do the rows that share an image, and the examples of a group.
  In a cache of latents, identical latents count as identical images.

**Groups.** Pass `group="patient_id"` to `load` or `split_sources`, or set it in a config, to name a field
whose values must not be divided between splits. Your files' own held-out split then raises `DataError` if it
shares a group with `train`. Without `group`, holding out examples raises `DataError` if the data seems to
have groups. That means a field with a name such as `patient_id`, `subject` or `video` whose values repeat, or
folders such as `patient_07/` inside class folders. Pass `group=""` if they do not matter.

**Duplicates of training images.** When a recipe loads your files, or a store that was prepared from them, it
leaves out of `validation` and `test` every image that is also in `train`. The number left out is in that
source's `info.duplicates`, and in `duplicates` in a run's results. If no image would remain, it raises
`DataError`. Nothing is left out by `load` itself, or by a recipe that is given split strings, a dict of
sources, a named data set, or splits that were saved from arrays.

**Which images are identical.** Two images are identical if their pixels are, whatever their file names,
formats and metadata. A resized or recompressed copy is not detected. The comparison reads each image once,
and its result for a store is kept in the cache. An `as_source` object is read again at each start. The images
of a store that is streamed from a bucket are not compared, because that would download all of them. Run
`python -m input_pipeline check` on such a store once instead.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.formats.load import OpenDataset, is_path
from input_pipeline.formats.named.catalogue import NAMES
from input_pipeline.formats.split_names import standard_split
from input_pipeline.io.files import StrPath
from input_pipeline.schema import (
    BOXES,
    AmbiguityError,
    DataError,
    Info,
    LabelMapField,
    is_numeric,
    is_plus_or_minus_one,
    unknown_name,
)
from input_pipeline.sources import holdout
from input_pipeline.sources.classes import (
    PLUS_OR_MINUS_ONE,
    class_numbers,
    has_classes,
    widest,
    with_shared_classes,
)
from input_pipeline.sources.roles import checked_roles, with_roles
from input_pipeline.sources.source import Source, is_split_string

Data = StrPath | Source | Mapping[str, Source]

# These are the splits of the named data sets. Validation examples are never trained on.
_NAMED_SPLITS = {"train": "train[:90%]", "validation": "train[90%:]", "test": "test"}
_IMAGENET_SPLITS = {"train": "train[:99%]", "validation": "train[99%:]", "test": "validation"}
THREE_WAY_SLICES = {"train": "[:80%]", "validation": "[80%:90%]", "test": "[90%:]"}
_HELD_OUT_SHARE = 0.2
_WAYS_TO_HOLD_OUT = ("hashed", "last")

_log = logging.getLogger(__name__)


class SplitSources(dict[str, Source]):
    """A source for each split, "train" among them."""

    @property
    def info(self) -> Info:
        """The train split's info, with the classes of every split if there are labels."""
        info = self["train"].info
        return class_info(self) if "label" in info.fields else info

    @property
    def image_shape(self) -> tuple[Any, ...]:
        """The images' (H, W, C). H and W are None unless every split's images have one size."""
        fields = self["train"].info.fields
        if "image" not in fields:
            raise ValueError(f"This recipe needs the field 'image', but the source has {', '.join(fields)}.")
        shapes = {source.info.fields["image"].shape for source in self.values()}
        return fields["image"].shape if len(shapes) == 1 else (None, None, fields["image"].shape[-1])

    @property
    def are_photos(self) -> bool:
        """Whether the images get ImageNet's crops: they are encoded, and are not all of one small size."""
        return not is_small(self.image_shape) and any(source.info.encoded for source in self.values())


def split_sources(
    data: Data,
    splits: Mapping[str, Any] | str | None = None,
    *,
    hold_out: str = "hashed",
    **load_options: Any,
) -> SplitSources:
    """Returns the source for each split that a recipe would use.

    Call it to look at the splits first, or to pass arguments of `load` that a recipe does not take. Then give
    its result to the recipe.

    Args:
        data: The name of a data set, a path, one source to divide, or a dict that already has a source for
            each split.
        splits: Replaces the default splits. For a name or a path, give a split string for each split, such as
            `{"train": "train", "test": "test"}`, or anything that `load` takes as `splits`. For one source,
            give a slice for each, such as `{"train": "[:90%]", "test": "[90%:]"}`. A dict of sources cannot
            take it.
        hold_out: Which examples of each class to hold out if the data has no test split. `"hashed"` chooses
            them by a hash, and `"last"` takes the last ones.
        **load_options: Arguments for `load`. One source can take only `group` and `roles`, and a dict of
            sources only `roles`.

    Returns:
        A dict with a source for each split, including `"train"`. A class has the same number in all of them.
        The dict also has three attributes:

        - `info` is the `Info` of the train split, with the classes of every split.
        - `image_shape` is `(H, W, C)`. `H` and `W` are None unless all the images have one size.
        - `are_photos` says whether `classification` gives the images ImageNet's preprocessing. It is True for
          encoded images, unless they all have one size with a smaller area than 96 x 96.

    Raises:
        ValueError: If `data` has no train split, or cannot take one of the arguments.
        DataError: If a held-out split cannot be kept apart from the training examples, or if the splits
            disagree about their classes.

    Example:
        sources = ip.recipes.split_sources("scans.csv", label="diagnosis", group="patient_id")
        data = ip.recipes.classification(sources)
    """
    if hold_out not in _WAYS_TO_HOLD_OUT:
        raise unknown_name("hold_out", hold_out, _WAYS_TO_HOLD_OUT)
    if isinstance(data, tuple | list):
        raise ValueError("Say which split each source is, in a dict: {'train': ..., 'test': ...}.")
    if isinstance(data, Mapping | Source):
        _refuse_unused_arguments(data, {"splits": splits, **load_options})
    has_split_strings = isinstance(splits, Mapping) and splits and all(map(is_split_string, splits.values()))
    if isinstance(data, Mapping):
        sources = dict(data)
    elif isinstance(data, Source):
        sources = _divide_source(holdout.with_group(data, load_options.get("group")), splits, hold_out)
    elif has_split_strings or data in NAMES:
        slices: Any = splits or (_IMAGENET_SPLITS if data == "imagenet2012" else _NAMED_SPLITS)
        dataset = OpenDataset(data, slices.values(), **load_options)
        sources = {split: dataset.load(part) for split, part in slices.items()}
    else:
        try:
            sources = _own_splits(data, OpenDataset(data, splits=splits, **load_options), hold_out)
        except AmbiguityError as error:
            # `load` gives only one split, which a recipe would divide again in place of the real test split.
            error.function, error.call = "ip.recipes.split_sources", error.call[:1]
            if hold_out != "hashed":
                error.fixes = tuple((when, {**fix, "hold_out": hold_out}) for when, fix in error.fixes)
            raise
    if "train" not in sources or not all(isinstance(source, Source) for source in sources.values()):
        raise ValueError(
            "A recipe needs a source for each split, 'train' among them: {'train': ..., 'test': ...}."
        )
    if isinstance(data, Mapping | Source):
        kinds = checked_roles(load_options.get("roles"))
        sources = {split: with_roles(source, kinds) for split, source in sources.items()}
    return SplitSources(with_shared_classes(sources))


def _refuse_unused_arguments(data: Mapping[str, Source] | Source, arguments: Mapping[str, Any]) -> None:
    """Refuses the arguments that cannot apply to sources that are already loaded."""
    accepted = {"roles", "data_dir"}  # Recipes pass these whatever their data is, and also box_format="".
    if isinstance(data, Source):
        accepted |= {"splits", "group"}
    for name, value in arguments.items():
        if value is not None and name not in accepted and (name, value) != ("box_format", ""):
            given = "a source" if isinstance(data, Source) else "a dict of sources"
            raise ValueError(
                f"{name}= has no effect on {given}. Leave it out, or give the data's name or path instead."
            )


def with_text_in_each(sources: SplitSources, field: str) -> SplitSources:
    """Leaves out the held-out splits that lack the train split's text, as COCO's test split does.

    "validation" then stands in for "test", as it does where a test split has no labels.
    """
    if field not in sources["train"].info.fields:
        return sources
    kept = SplitSources({split: source for split, source in sources.items() if field in source.info.fields})
    for split in sources.keys() - kept.keys():
        _log.info("The %s split has no %r, so it cannot be scored.", split, field)
    if "test" in sources and "test" not in kept and "validation" in kept:
        kept["test"] = kept["validation"]
    return kept


def _divide_source(source: Source, slices: Any, hold_out: str) -> dict[str, Source]:
    if slices or _is_benchmark(source):
        return {split: source.select(part) for split, part in (slices or THREE_WAY_SLICES).items()}
    train, test, *validation = holdout.hold_out(source, [0.1, 0.1], takes_last=hold_out == "last")
    if validation:
        return {"train": train, "validation": validation[0], "test": test}
    return {"train": train, "test": test}


def _is_benchmark(source: Source) -> bool:
    """Returns whether a source is a named or generated data set, in order. Those are already shuffled."""
    info = source.info
    is_imagenet = info.name == "imagenet2012"
    is_named = info.name in NAMES and info.label_column is None and is_imagenet == info.encoded
    if not (info.generated or is_named) or info.group or not info.store:
        return False
    return all((np.diff(ids) > 0).all() for _, ids in source.origins(np.arange(len(source))))


def _was_prepared_from_files(info: Info) -> bool:
    """Returns whether a saved store was prepared from a user's files. Any other is used as it was saved."""
    return info.origin not in ("memory", "object") and not (info.generated or info.name in NAMES)


def _own_splits(name: StrPath, dataset: OpenDataset, hold_out: str) -> dict[str, Source]:
    """Returns the splits of a user's files or of a TFDS data set.

    Where there is no "test", "validation" stands in for it, or else a part of "train" is held out.
    """
    train = dataset.load("train")
    sources = {"train": train}
    names = {standard_split(own): own for own in dataset.splits} | {own: own for own in dataset.splits}
    for split in ("validation", "test"):
        if split not in names:
            continue
        source = dataset.load(names[split])
        if _is_labelled(source) or not _is_labelled(train):
            sources[split] = source
        else:
            _log.info("The %s split has no labels, so it cannot be scored.", split)
    is_store_of_files = dataset.dataset.is_streamable and _was_prepared_from_files(train.info)
    if dataset.dataset.is_users_files or is_store_of_files:
        sources = holdout.without_training_images(sources)
    elif sources.keys() == {"train", "test"} and not is_path(name):  # Follow _NAMED_SPLITS.
        sources = {
            "train": train.select("[:90%]"),
            "validation": train.select("[90%:]"),
            "test": sources["test"],
        }
    for held_out, source in sources.items():
        if source.info.duplicates:
            message = "%d image(s) of the %s split are identical to training images, and are not scored."
            _log.warning(message, source.info.duplicates, held_out)
    if "test" not in sources and "validation" in sources:
        sources["test"] = sources["validation"]
        _log.info("%s has no test split to score, so its validation split is used as the test split.", name)
    elif "test" not in sources:
        takes_last = hold_out == "last" or dataset.dataset.is_hashed or not is_path(name)
        if train.info.group is None:
            dataset.check_no_groups()
        with dataset.completing_fixes():
            sources["train"], sources["test"] = holdout.hold_out(
                train, [_HELD_OUT_SHARE], takes_last=takes_last
            )
        _log.info("%s has no test split, so %d of its images are held out.", name, len(sources["test"]))
    return sources


def _is_labelled(source: Source) -> bool:
    """Returns whether a split can be scored. Where a split's labels are secret, TFDS makes them all -1."""
    if LabelMapField in source.info.kinds.values():
        return True
    if BOXES in source.info.roles and max(source.bounds(BOXES) or ()):
        return True
    if "label" not in source.info.fields:
        return False
    bounds = source.bounds("label")
    if bounds and min(bounds) >= 0:
        return True
    return bool((source.column("label") != -1).any())


def is_small(shape: tuple[Any, ...]) -> bool:
    """Returns whether images of this shape have a smaller area than 96 x 96, as in Big Transfer's rule."""
    return shape[0] is not None and shape[0] * shape[1] < 96 * 96


def class_info(sources: Mapping[str, Source]) -> Info:
    """Returns the train split's info with every split's classes. Unknown classes are counted from labels."""
    info = sources["train"].info
    if "label" not in info.fields:
        raise ValueError(
            f"This recipe needs labels, but {info.name} has none. Put each class's photos in a folder, "
            "or name a table's column with label=."
        )
    labelled = [source for source in sources.values() if "label" in source.info.fields]
    is_unnamed_pair = info.num_classes == 2 and "label" not in info.label_names and has_classes(info)
    if is_unnamed_pair and not info.is_user_object and is_plus_or_minus_one(class_numbers(sources["train"])):
        raise DataError(PLUS_OR_MINUS_ONE)
    if info.num_classes is not None:
        return widest([info, *map(_with_classes_counted, labelled)])
    if not (has_classes(info) or is_numeric(info.fields["label"].dtype)):
        raise ValueError(f"This recipe needs labels that are numbers or strings, not {info.fields['label']}.")
    labels = [class_numbers(each) if has_classes(each.info) else each.column("label") for each in labelled]
    if labels[0].ndim == 2:
        return dataclasses.replace(info, num_classes=labels[0].shape[1])
    if not all(np.array_equal(each, np.floor(each)) and np.isfinite(each).all() for each in labels):
        return info  # Regression targets have no classes.
    return dataclasses.replace(info, num_classes=max(int(each.max()) for each in labels) + 1)


def _with_classes_counted(source: Source) -> Info:
    """Returns a source's info. A user's object may not know how many classes it has, so they are counted."""
    info = source.info
    if info.num_classes is not None or not has_classes(info):
        return info
    return dataclasses.replace(info, num_classes=int(class_numbers(source).max(initial=-1)) + 1)
