"""Defines `Source`, the selections that can be made from one, and the split strings that name them.

Split strings, such as "train[:90%]+test", are written as in TFDS, but do not need that package.
"""

import abc
import functools
import hashlib
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.images.decode import decode
from input_pipeline.images.photo import PHOTO, unstacked
from input_pipeline.io.paths import PathOrAddress, as_path
from input_pipeline.io.resources import decoding_budget
from input_pipeline.schema import Info, PerBoxField, Rows, unknown_name
from input_pipeline.store.copying import SERIAL, copy_of
from input_pipeline.store.remote import Remote
from input_pipeline.store.shards import NO_STAMP, Input
from input_pipeline.store.writing import write_store

if TYPE_CHECKING:
    from jax.sharding import Sharding

    from input_pipeline.transforms.base import Batch, Transform

MAX_EXAMPLES = 2**31 - 1  # Ids are int32.

_ROWS_PER_READ, _ROWS_PER_REMOTE_READ = 4096, 1 << 18
_SMALL_ROW_BYTES = 256
_READS_IN_BUDGET = 4  # This many reads must fit in the decoding budget together.

_SPLIT_TERM = re.compile(r"([\w-]+)\s*(\[.*\])?", re.ASCII)
_BOUND = r"\s*(-?\d{1,18}(?:_\d{3})*|-?(?:\d{1,3}(?:\.\d{0,18})?|\.\d{1,18})%)?\s*"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}\]", re.ASCII)


class Source(abc.ABC):
    """A collection of examples that can be read by index, in any order.

    Make one with `load`, `from_arrays`, `from_files` or `as_source`. `len(source)` is the number of examples.
    `source[3]` is one example, as a dict of NumPy values in which `"image"` has the shape `(H, W, C)`.

    Indexing with a slice, a list of indices or a boolean mask gives a dict of stacked values. If the images
    differ in size, the images and label maps are lists instead. Boxes and their other fields are arrays of
    arrays.

    Attributes:
        info: An `Info` that describes the fields, the classes and the origin of the examples.
    """

    bytes_held = 0  # The memory that reading one example takes, or 0 if it is only a view of a mapped file.
    part_sizes: tuple[int, ...] = ()  # The lengths of the sources that `concat` joined, if it made this one.

    def __init__(self, size: int, info: Info) -> None:
        if size > MAX_EXAMPLES:
            raise ValueError(f"A source holds at most {MAX_EXAMPLES:,} examples, not {size:,}. Split it.")
        if size == 0:
            raise ValueError("The source would be empty. Give it at least one example.")
        self._size = size
        self.info = info

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<Source {self.info.name}: {len(self):,} examples of {', '.join(self.info.fields)}>"

    def _repr_html_(self) -> str:
        """Returns what a notebook shows: a summary, and a few examples as they are stored."""
        from input_pipeline.display.notebook import source_html  # Only notebooks pay for this import.

        return source_html(self, len(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """Returns one example for an integer, or stacked examples for a slice, indices or a boolean mask."""
        if _is_scalar(index):
            return {name: rows[0] for name, rows in self[[index]].items()}
        rows = self.read(np.asarray(self._indices(index), np.int64), list(self.info.fields))
        return {name: self._decoded(name, values) for name, values in rows.items()}

    def column(self, name: str, ids: Any = slice(None)) -> Any:
        """Returns one field of some or all examples, without reading the other fields if possible.

        Use it to look up values that are not in a batch, as in `source.column("caption", batch["id"])`.

        Args:
            name: The field's name.
            ids: One index or several, such as a batch's `"id"`. The default is every example.

        Raises:
            ValueError: If there is no such field, or if an id is negative, which marks padding.
        """
        if name not in self.info.fields:
            raise unknown_name("field", name, self.info.fields)
        if _is_scalar(ids):
            return self.column(name, [ids])[0]
        ids = self._ids_without_padding(ids, name)
        if self.info.fields[name].is_encoded or isinstance(self.info.fields[name], PerBoxField):
            return self._decoded(name, self.read(ids, [name])[name])
        is_small_and_remote = self.remotes and self.info.fields[name].nbytes <= _SMALL_ROW_BYTES
        step = _ROWS_PER_REMOTE_READ if is_small_and_remote else _ROWS_PER_READ
        chunks = np.split(ids, range(step, len(ids), step))
        return np.concatenate([self.read(chunk, [name])[name] for chunk in chunks])

    def paths(self, ids: Any) -> Any:
        """Returns the path of an example's image file, or a list of paths for several examples.

        Args:
            ids: One index or several, such as a batch's `"id"`.

        Raises:
            ValueError: If the images are not encoded, or if an id is negative, which marks padding.
        """
        if not self.info.encoded:
            raise ValueError(f"{self.info.name}'s examples are not separate files, so they have no paths.")
        if _is_scalar(ids):
            return self.paths([ids])[0]
        photos = self.read(self._ids_without_padding(ids, "file"), ["image"])["image"]
        return [os.fsdecode(bytes(path)) for path in photos["path"]]

    def select(self, selection: Any) -> "Source":
        """Returns a source with some of these examples, without copying them.

        Args:
            selection: A string such as `"[:80%]"`, a slice, a list of indices, or a mask of booleans.

        Raises:
            ValueError: If the selection is empty or reaches outside the source. A list with a 0 or 1 for
                every example is rejected too, because it could be either a mask or indices.
        """
        if isinstance(selection, str):
            return self._select(parse_slice(selection, len(self)))
        try:
            return self._select(self._indices(selection, shortest_mask=3))
        except IndexError as error:
            raise ValueError(str(error)) from None

    def filter(self, predicate: Callable[[Mapping[str, np.ndarray]], Any]) -> "Source":
        """Returns a source with the examples for which a condition holds, without copying them.

        Compare integer labels, such as those of class folders, with `source.info.class_names.index(name)`.
        Comparing them with the name itself raises `ValueError`.

        `filter` never decodes an image. So the function cannot ask for encoded images, or for any image or
        label map of an `as_source` object. To filter by pixels, compute a score with `map`, add it with
        `with_columns`, and filter on the score.

        Args:
            predicate: Takes a mapping from each field's name to its whole column. It returns one boolean for
                each example, as a NumPy or JAX array. Only the columns that it asks for are read.

        Raises:
            ValueError: If the result is not one boolean for each example, or if none of them is True.

        Example:
            good = source.filter(lambda columns: (columns["score"] > 0.5) & (columns["label"] != 3))
        """
        from input_pipeline.sources.derived import filtered  # It imports this module.

        return filtered(self, predicate)

    def with_columns(self, /, **columns: Any) -> "Source":
        """Returns a source with added or replaced fields, without copying any images.

        The other fields are read as fast as before, and a streamed store stays streamed. The digest covers
        the new values, so a position that was saved without them is rejected.

        A field that is replaced keeps its role, but loses its class names. Two names have further effects:

        - `label`: The classes are inferred again, as in `from_arrays`. Give string labels to name them.
        - `image`: The images become arrays, and `pixel_range` is dropped.

        Args:
            **columns: One row for each example, in any form that `from_arrays` takes: numbers, strings, lists
                of strings or boxes. Arrays are not copied, so do not change them afterwards.

        Raises:
            ValueError: If a name is `id` or `mask`, or if a column has the wrong length, shape or dtype.

        Example:
            scored = source.with_columns(score=np.linspace(0, 1, len(source)))
        """
        from input_pipeline.sources.derived import with_columns  # It imports this module.

        return with_columns(self, columns)

    def map(
        self,
        fn: Callable[["Batch"], Mapping[str, Any]],
        path: PathOrAddress,
        *,
        transform: "Transform | None" = None,
        batch_size: int = 256,
        keep: str | Iterable[str] = (),
        seed: int = 0,
        sharding: "Sharding | None" = None,
        num_threads: int | None = None,
    ) -> "Source":
        """Runs a function over every example once, and writes the results to a new store.

        `fn` is called on each batch of `eval_batches`. Every batch has the same shape, so a jitted function
        compiles once. Batches hold no text, so add a `tokenize` transform, or look text up with `column`.

        **What is stored.** The outputs keep their dtypes, including bfloat16. They may also be strings or
        lists of strings. Padding rows and the batch's own `"id"` and `"mask"` are dropped, so `fn` can return
        `{**batch, "features": x}`.

        Class names, roles, `pixel_range` and `group` carry over for a field that is in `keep`, or that `fn`
        returns with every value unchanged. A label map that was resized has changed, so give it its role
        again with `ip.load(path, roles=...)`.

        **Random transforms are drawn once.** The store holds the draws for `seed`, so every epoch sees the
        same crop or flip, and `map` logs a warning. For fresh draws, give the random transforms to the
        `Loader` that reads the new store.

        **Held-out splits.** Identical images cannot be recognised from their features. So split the data
        first with `ip.recipes.split_sources`, and map each split. To hold out part of the new store instead,
        keep the `group` field.

        **Resuming.** After a kill, Ctrl-C or an exception, make the same call again to continue from the
        finished shards. A shard is about 1/32 of the store, but at least four batches and at most about
        256 MiB. The shards are reused only if both of the following checks pass. Otherwise `map` logs a
        warning and deletes them, so that a store never mixes the outputs of two functions.

        - A hash must be unchanged. It covers the source, `transform`, `keep`, `batch_size`, `seed` and the
          function's code. It also covers every array and plain value that the function refers to, including
          those inside dicts, lists and your own objects. Counters and logs that your code itself assigns or
          appends to are left out.
        - The first batch of every finished shard must give the same output again, bit for bit. This catches
          other dependencies, such as files, environment variables and the attributes of a library's objects.

        A change that is outside the hash and alters none of those batches is not noticed. That includes most
        edits to an `as_source` object, whose digest covers only a sample. After such a change, delete the
        folder.

        A function that is not exactly repeatable starts again from the beginning. XLA may choose different
        GPU kernels in each run, unless you set `XLA_FLAGS=--xla_gpu_deterministic_ops=true`. A different
        number of devices may change the last bits too.

        A finished store is never reused: `map` computes it again, and replaces it only when the new one is
        complete. To skip the work, call `ip.load(path)`.

        **Several hosts.** After `jax.distributed.initialize()`, every process must call `map` with the same
        whole source and the same arguments. `path` must be in a bucket, or on a disk that every process sees.
        `fn` gets global arrays. It returns global arrays, or NumPy arrays with its own process's rows.

        Process 0 gathers and writes the outputs, so its disk or network link limits the speed. The files are
        the same as one process would write from the same outputs. If one process fails, the others raise a
        `DataError` that says why. Restart all of them. If `fn` has collectives, the other processes may be
        left waiting, and you may have to kill them.

        Args:
            fn: Takes a batch, and returns a dict of arrays with one row for each row of the batch.
            path: A folder on a disk, or an address such as `"gs://bucket/folder"`.
            transform: The transform to apply before `fn`.
            batch_size: The number of rows in a batch, over all devices and processes.
            keep: Fields to copy from this source unchanged, without applying the transform. They may include
                text and encoded images.
            seed: The seed of the transform's random draws.
            sharding: How a batch is divided among devices, as for `Loader`.
            num_threads: The number of threads that make batches, as for `Loader`.

        Returns:
            The new store as a source, whose example i comes from example i of this source. A store in a
            bucket is streamed without a disk cache. Use `ip.load(path)` to get one with a cache.

        Raises:
            ValueError: If the folder is this source's own or holds other files, or if `fn` does not return
                one storable row for each row of the batch.
            DataError: If `fn` returns NaN or infinity in a row that is not padding, if its shapes change
                between batches, or if writing fails. Any store that was in the folder is kept.

        Example:
            features = source.map(encode, "features/train", transform=ip.resize(224), keep=["label"])
        """
        from input_pipeline.loading.mapping import map_source  # That layer imports this one.

        options = {"transform": transform, "seed": seed, "sharding": sharding, "num_threads": num_threads}
        return map_source(self, fn, path, keep, batch_size, **options)

    def save(self, path: PathOrAddress) -> None:
        """Writes a store that `load(path)` can open without the original data.

        The store has this source's digest, so saved positions work with it too. It keeps the class names,
        roles and `pixel_range`. Other processes may read or save the same path at the same time. Saving to a
        bucket leaves no local copy.

        Args:
            path: A folder on a disk, or an address such as `"gs://bucket/folder"`.

        Raises:
            ValueError: If the folder holds other files, or a field cannot be stored.
            DataError: If writing fails. Any store that was there is kept.

        Example:
            train.save("flowers/train")
            test.save("flowers/test")
            test = ip.load("flowers", "test")
        """
        write_store(as_path(path), self.info.name, Input(NO_STAMP, lambda: copy_of(self, self.info)), SERIAL)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the examples and their order, which does not depend on where or when they were read."""
        return self._digest()

    @abc.abstractmethod
    def _digest(self) -> str: ...

    @property
    def labels_digest(self) -> str | None:
        """A hash of the labels of an `as_source` object or of its saved copy. For other sources it is None.

        Saved positions include it, because such an object's `digest` covers only a few of its examples.
        """
        return None

    @abc.abstractmethod
    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        """Reads some fields without decoding them. Every other way to read a source calls this method.

        Args:
            ids: The indices of the examples, which must be in range.
            fields: The names of the fields to read.
            leave: Fields that need not be copied. The source may return them as `Picked`, `LocatedPhotos` or
                a list of rows.

        Returns:
            A new array for each field. Encoded images stay encoded.
        """

    def rows_at_once(self, most: int) -> int:
        """Returns how many examples one `read` can ask for within the memory budget.

        Args:
            most: An upper limit on the result.
        """
        return max(1, min(most, decoding_budget() // (_READS_IN_BUDGET * self.bytes_held or 1)))

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        """Returns each encoded image's `(height, width)`, or None if the images would have to be read.

        Args:
            ids: An array of indices.
        """
        return None

    def image_sizes(self, ids: np.ndarray) -> np.ndarray:
        """Returns each image's `(height, width)`. The images are read only if their sizes are not recorded.

        Args:
            ids: An array of indices.
        """
        size = self.info.fields["image"].shape[:2]
        if None not in size:
            return np.tile(size, (len(ids), 1))
        if (sizes := self.photo_sizes(ids)) is not None:
            return sizes.astype(np.int64)
        photos = (self.read(one, ["image"])["image"][0] for one in ids[:, None])
        return np.array([(photo["height"], photo["width"]) for photo in photos], np.int64)

    def bounds(self, name: str) -> tuple[int, int] | None:
        """Returns a lower and an upper bound of an integer field, or None if it would have to be read.

        For a per-box field, these are bounds on an image's number of boxes, and they are always known.

        Args:
            name: The field's name.
        """
        return None

    @property
    def remotes(self) -> Sequence[Remote]:
        """The stores in buckets that this source streams from."""
        return ()

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        """Starts to fetch streamed rows. They stay in memory as long as the caller keeps the result.

        Args:
            ids: An array of the indices that will be read.
            fields: The names of the fields that will be read.
        """
        return None

    @property
    def unselected(self) -> "Source":
        """The source that this one was selected from, or this one if it is not a selection."""
        return self

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        """Returns a key for each store or object that some examples are read from, with their indices there.

        Args:
            ids: An array of indices.
        """
        return [(self.info.store or id(self), ids)]

    def _select(self, indices: range | np.ndarray) -> "Source":
        return _selection_of(self, indices)

    def _decoded(self, name: str, rows: np.ndarray) -> Any:
        if isinstance(self.info.fields[name], PerBoxField):
            return np.fromiter(map(np.copy, rows), object, len(rows))
        if rows.dtype != PHOTO:
            return rows
        images = [decode(photo) for photo in unstacked(rows)]
        shape, dtype = self.info.fields[name]
        return images if None in shape else np.array(images, dtype).reshape(-1, *shape)

    def _ids_without_padding(self, ids: Any, wanted: str) -> np.ndarray:
        if not isinstance(ids, slice) and np.any(np.asarray(ids) < 0):
            raise ValueError(
                f"A negative id marks padding, which has no {wanted}. Keep only the rows that 'mask' marks."
            )
        return np.asarray(self._indices(ids), np.int64)

    def _indices(self, index: Any, shortest_mask: int = 16) -> range | np.ndarray:
        """Returns the ids that a slice, a list of integers or a boolean mask stands for.

        A 0 or 1 for each example is refused as ambiguous. That check starts at `shortest_mask` examples,
        because a few ids may be all zeros and ones by chance.
        """
        if isinstance(index, slice):
            return range(len(self))[index]
        ids = np.asarray(index)
        if ids.dtype == bool and ids.shape == (len(self),):
            return np.flatnonzero(ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                "Index a source with an integer, a slice, a list of integers or one boolean for each "
                f"example, not {ids.dtype} of shape {ids.shape}. For a whole field, use column(name)."
            )
        outside = ids[(ids < -len(self)) | (ids >= len(self))]
        if outside.size:
            raise IndexError(f"Index {outside[0]} is outside this source of {len(self):,} examples.")
        if len(ids) == len(self) >= shortest_mask and ids.min() >= 0 and ids.max() <= 1:
            raise ValueError(
                f"These {len(ids):,} zeros and ones, one for each example, could be a mask or indices. For a "
                "mask, pass np.asarray(values, bool). To repeat the first two examples, use the same "
                "indices on source.select(slice(2))."
            )
        return ids.astype(np.int64) % len(self)


def _is_scalar(index: Any) -> bool:
    return not isinstance(index, slice) and np.ndim(index) == 0


class Selection(Source):
    """Some of another source's examples. A range costs no memory, whatever its length."""

    def __init__(self, parent: Source, indices: range | np.ndarray) -> None:
        super().__init__(len(indices), parent.info)
        self.parent = parent
        self.bytes_held = parent.bytes_held
        self._chosen = indices

    def _parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids + self._chosen.start if isinstance(self._chosen, range) else self._chosen[ids]

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        return self.parent.read(self._parent_ids(ids), fields, leave)

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self.parent.photo_sizes(self._parent_ids(ids))

    def bounds(self, name: str) -> tuple[int, int] | None:
        return self.parent.bounds(name)

    @property
    def remotes(self) -> Sequence[Remote]:
        return self.parent.remotes

    @property
    def labels_digest(self) -> str | None:
        return self.parent.labels_digest

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return self.parent.fetch_ahead(self._parent_ids(ids), fields)

    @property
    def unselected(self) -> Source:
        return self.parent.unselected

    def origins(self, ids: np.ndarray) -> list[tuple[Hashable, np.ndarray]]:
        return self.parent.origins(self._parent_ids(ids))

    def _select(self, indices: range | np.ndarray) -> Source:
        if isinstance(indices, range) and indices.step == 1:
            return _selection_of(self.parent, self._chosen[indices.start : max(indices.start, indices.stop)])
        return _selection_of(self.parent, self._parent_ids(np.asarray(indices, np.int64)))

    def _digest(self) -> str:
        if isinstance(self._chosen, range):
            return digest_of(self.parent.digest, self._chosen.start, self._chosen.stop)
        return digest_of(self.parent.digest, hashlib.sha256(self._chosen.astype("<i8").data).hexdigest())


class WithInfo(Selection):
    """All of another source's examples, with a different `info` and the same digest."""

    def __init__(self, parent: Source, info: Info) -> None:
        super().__init__(parent.parent if isinstance(parent, WithInfo) else parent, range(len(parent)))
        self.info = info
        self.part_sizes = parent.part_sizes

    def _select(self, indices: range | np.ndarray) -> Source:
        return _selection_of(self, indices)  # A selection of the parent would lose the info.

    def _digest(self) -> str:
        return self.parent.digest


def without_fields(source: Source, names: Collection[str]) -> Source:
    """Returns a source that lacks some fields, so that they are never read. The digest stays the same.

    Args:
        source: Any source.
        names: The fields to leave out. Names that the source lacks are ignored.
    """
    return WithInfo(source, source.info.without(names)) if source.info.fields.keys() & names else source


def _selection_of(source: Source, indices: range | np.ndarray) -> Source:
    """Returns a selection in its canonical form, so that its digest does not depend on how it was written."""
    if not (isinstance(indices, range) and indices.step == 1):
        indices = np.asarray(indices, np.int64)
        if indices.size and np.all(np.diff(indices) == 1):
            indices = range(indices[0], indices[-1] + 1)
    is_everything = isinstance(indices, range) and indices == range(len(source))
    return source if is_everything else Selection(source, indices)


def is_split_string(text: object) -> bool:
    """Returns whether a value is a split string such as `"train[:90%]+test"`, and not a path or a pattern.

    Args:
        text: The value to test. Anything other than a string gives False.
    """
    return isinstance(text, str) and all(_SPLIT_TERM.fullmatch(term.strip()) for term in text.split("+"))


def split_names_in(split: str) -> list[str]:
    """Returns the names in a split string, without those of any malformed terms."""
    terms = (_SPLIT_TERM.fullmatch(term.strip()) for term in str(split).split("+"))
    return [term[1] for term in terms if term]


def parse_split(
    split: str, names: Sequence[str], *, standard: Callable[[str], str] = str
) -> list[tuple[str, str]]:
    """Parses a split string: "train[:90%]+test" gives [("train", "[:90%]"), ("test", "[:]")].

    Args:
        split: The split string. "all" stands for every split.
        names: The splits that exist.
        standard: Gives the standard spelling of a name that is not among `names`.

    Raises:
        ValueError: If the string is malformed, or names a split that does not exist.
    """
    terms = []
    for term in str(split).split("+"):
        match = _SPLIT_TERM.fullmatch(term.strip())
        if not match:
            raise ValueError(
                f"Cannot read the split {split!r}. Write it like 'train', 'train[:90%]', "
                "'train[100:200]' or 'train+test'."
            )
        name = match[1] if match[1] in names else standard(match[1])
        selection = match[2] or "[:]"
        _slice_bounds(selection)  # This reports a typing mistake before any download starts.
        if name == "all" and not match[2]:
            terms += [(each, selection) for each in names]
        elif name in names:
            terms.append((name, selection))
        else:
            raise unknown_name("split", name, names)
    return terms


def parse_slice(selection: str, size: int) -> range:
    """Returns the indices that a slice such as "[-10%:]" picks out of `size` examples.

    Raises:
        ValueError: If the slice is malformed, is empty, or reaches outside the examples.
    """
    start, stop = _slice_bounds(selection)
    indices = range(_bound_to_index(start, size, default=0), _bound_to_index(stop, size, default=size))
    if not (0 <= indices.start <= size and 0 <= indices.stop <= size):
        raise ValueError(f"The slice {selection} reaches outside the {size:,} examples. Narrow it.")
    if not indices:
        raise ValueError(f"The slice {selection} of {size:,} examples is empty. Widen it.")
    return indices


def _slice_bounds(selection: str) -> tuple[str | None, str | None]:
    match = _SLICE.fullmatch(selection.strip())
    if not match:
        raise ValueError(
            f"Cannot read the slice {selection!r}. Write it like '[:90%]', '[-10%:]' or '[100:200]'."
        )
    if len({bound.endswith("%") for bound in match.groups() if bound and bound != "0"}) > 1:
        raise ValueError(f"The slice {selection} mixes a percentage with a count. Use one for both ends.")
    return match[1], match[2]


def _bound_to_index(bound: str | None, size: int, default: int) -> int:
    if bound is None:
        return default
    index = round(float(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
    # The sign is read before rounding. Otherwise "[-1%:]" of 40 examples would be all of them.
    return size + index if float(bound.rstrip("%")) < 0 else index
