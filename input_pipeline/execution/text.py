"""Makes the tokens of a `tokenize` step: on the host for each batch, or once for a source on the devices.

Tokens do not depend on images, so they are made as early as the text is final, wherever the step stands in
its chain. That is on reading, or after a `map_numpy` that comes before the step. The steps around it can
therefore run where they would without it.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from input_pipeline.execution.host import Fields, Operation, bytes_in
from input_pipeline.io.resources import ranges
from input_pipeline.native.binding import Workers
from input_pipeline.schema import DataError, Field, Rows, is_numeric
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform, steps_within
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.state import ChainError
from input_pipeline.transforms.text import NO_CAPTION, captions_in, tokenize

_ROWS_PER_SCAN = 1 << 16


class Tokenize(Operation):
    """Adds a step's tokens to the rows.

    Args:
        step: The step.
        source: The loader's source.
        fields: The fields of the rows that this operation gets.

    Raises:
        ChainError: If the fields do not suit the step.

    Attributes:
        made: The fields that it adds.
    """

    name = "tokenize"
    advice = "Use a faster tokenizer, or tokenize once and keep the tokens with source.with_columns."

    def __init__(self, step: tokenize, source: Source, fields: Fields) -> None:
        text_fields = [name for name, field in fields.items() if not is_numeric(field.dtype)]
        if step.field not in text_fields:
            others = [name for name, field in source.info.fields.items() if not is_numeric(field.dtype)]
            others = sorted({*others, *text_fields} - {step.field, "label"})
            fix = f"Choose one with field=: {', '.join(others)}." if others else "Give the source captions."
            raise ChainError(f"tokenize needs a field of text, but there is none named {step.field!r}. {fix}")
        self.step, self._source = step, source
        self.made = step.fields(self._most_captions if step.captions == "all" else 1)
        if taken := sorted(self.made.keys() & fields.keys()):
            raise ChainError(f"The batch has a field {taken[0]!r} already. Give tokenize a prefix.")
        self.row_bytes = bytes_in(self.made)

    @functools.cached_property
    def _most_captions(self) -> int:
        """The most captions that any example of the source has, and at least 1."""
        source, name, most = self._source, self.step.field, 1
        if name in source.info.fields and source.info.fields[name].dtype.hasobject:
            for part in ranges(len(source), _ROWS_PER_SCAN):
                ids = np.arange(part.start, part.stop)
                most = max(most, *map(len, self._captions(source.column(name, ids), ids)))
        return most

    def __call__(self, rows: Rows, keys: np.ndarray, workers: Workers) -> Rows:
        captions = self._captions(rows[self.step.field], rows["id"])
        if self.step.captions == "all":
            return rows | self._every_caption(captions, rows["id"])
        chosen = self.step.choose(np.array(list(map(len, captions))), keys).tolist()
        texts = ["" if n == NO_CAPTION else own[n] for own, n in zip(captions, chosen, strict=True)]
        return rows | self.step.encode(texts)

    def _captions(self, values: np.ndarray, ids: np.ndarray) -> list[tuple[str, ...]]:
        captions = []
        for value, example_id in zip(values.tolist(), ids.tolist(), strict=True):
            try:
                captions.append(captions_in(value))
            except ValueError as error:
                raise DataError(
                    f"The {self.step.field!r} of example {example_id} cannot be tokenized: {error}. "
                    "Give it as a string, or a list of strings."
                ) from None
        return captions

    def _every_caption(self, captions: list[tuple[str, ...]], ids: np.ndarray) -> Rows:
        counts = np.array(list(map(len, captions)))
        if counts.max() > self._most_captions:
            raise ChainError(
                f"Example {ids[counts.argmax()]} now has {counts.max()} captions, but captions='all' has "
                f"room only for the source's most, {self._most_captions}. Add captions to the source, with "
                "with_columns."
            )
        made = self._in_slots(captions, self._most_captions)
        slots = range(self._most_captions)
        is_real = [[n < len(own) and bool(own[n].strip()) for n in slots] for own in captions]
        return made | {f"{self.step.prefix}caption_mask": np.array(is_real)}

    def _in_slots(self, captions: list[tuple[str, ...]], slots: int) -> Rows:
        """Returns the tokens and their mask as (rows, slots, length). Unused slots are all padding."""
        encoded = self.step.encode([text for own in captions for text in own])
        is_used = np.arange(slots) < np.array(list(map(len, captions)))[:, None]
        made = {}
        for name, values in encoded.items():
            padding = self.step.pad_token if name == self.step.tokens_name else False
            made[name] = np.full((len(captions), slots, self.step.length), padding, values.dtype)
            made[name][is_used] = values
        return made

    @property
    def table_fields(self) -> Fields:
        """The columns that stand for the text on a device. `table` fills them, and `from_table` reads them.

        Unless the step takes all captions, each has a last slot for the empty text.
        """
        if self.step.captions == "all":
            return self.made
        slots = self._most_captions + 1
        tables = {name: field._replace(shape=(slots, *field.shape)) for name, field in self.made.items()}
        return tables | {_counts_name(self.step): Field((), np.dtype(np.int32))}

    def table(self, values: np.ndarray, ids: np.ndarray) -> Rows:
        """Returns the rows of `table_fields` for these examples, whose text is `values`."""
        captions = self._captions(values, ids)
        if self.step.captions == "all":
            return self._every_caption(captions, ids)
        made = self._in_slots(captions, self._most_captions + 1)
        for name, empty in self.step.encode([""]).items():
            made[name][:, NO_CAPTION] = empty
        return made | {_counts_name(self.step): np.array(list(map(len, captions)), np.int32)}


def early_tokenizing(transform: Transform, source: Source, fields: Fields) -> list[Tokenize]:
    """Returns an operation for each step that no `map_numpy` comes before. `fields` are those read.

    Raises:
        ChainError: If another step holds a `tokenize`, or the fields do not suit one.
    """
    for step in transform.steps:
        if any(isinstance(inner, tokenize) for inner in steps_within(*step.inner)):
            raise ChainError(
                f"tokenize cannot be inside {step.kind}, so put it after that. To leave some captions out, "
                "use its argument drop. To choose among texts, give each example a list of them."
            )
    operations = []
    for step in steps_within(transform):
        if isinstance(step, map_numpy):
            break
        if isinstance(step, tokenize):
            operations.append(Tokenize(step, source, fields))
            fields = {**fields, **operations[-1].made}
    return operations


def from_table(step: tokenize, rows: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    """Replaces some rows' tables of tokens with the captions that the host would choose. It runs in JAX."""
    rows = dict(rows)
    if step.captions != "all":
        chosen = step.choose(rows.pop(_counts_name(step)), keys)
        for name in step.fields(1):
            rows[name] = jnp.take_along_axis(rows[name], chosen[:, None, None], axis=1)[:, 0]
    return rows


def _counts_name(step: tokenize) -> str:
    return f"<captions of {step.tokens_name}>"
