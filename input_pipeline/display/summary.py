"""Describes a source in a few headed lines of plain text."""

from collections.abc import Iterator, Mapping, Sequence

from input_pipeline.schema import Field, Info, TextListField

Line = tuple[str, str]  # A heading and its text.

_MAX_COUNTS_LISTED, _MAX_NAMES_LISTED = 100, 20


def describe(info: Info, class_counts: Mapping[str, int] | None = None) -> Iterator[Line]:
    """Yields the lines that describe a source. It reads no example.

    Args:
        info: What the source holds.
        class_counts: The number of examples of each class, if the caller has counted them.
    """
    yield "fields", describe_fields(info.fields)
    if class_counts:
        yield "classes", _describe_counts(class_counts)
    elif "label" in info.label_names:
        yield "classes", _describe_names(info.label_names["label"])
    elif info.num_classes:
        yield "classes", f"{info.num_classes:,}"
    for field, names in info.label_names.items():
        if field != "label":
            yield "classes", f"{field} has {_describe_names(names)}"
    if info.pixel_range:
        yield "pixels", "{:g} to {:g}".format(*info.pixel_range)
    if info.skipped:
        yield "left out", f"{len(info.skipped):,}, such as {min(info.skipped.values())}"
    if info.origin:
        yield "origin", info.origin


def describe_fields(fields: Mapping[str, Field]) -> str:
    """Returns each field's name, dtype and shape. A side that differs between examples is "any"."""
    return ", ".join(f"{name} {_describe_field(field)}" for name, field in fields.items())


def _describe_field(field: Field) -> str:
    if isinstance(field, TextListField):
        return "str (any,)"
    return f"{field.dtype.name} {str(field.shape).replace('None', 'any')}"


def _describe_names(names: Sequence[str]) -> str:
    listed = ", ".join(map(str, names[:_MAX_NAMES_LISTED]))
    rest = len(names) - _MAX_NAMES_LISTED
    return f"{len(names):,} ({listed}, and {rest:,} more)" if rest > 0 else f"{len(names):,} ({listed})"


def _describe_counts(counts: Mapping[str, int]) -> str:
    if len(counts) <= _MAX_COUNTS_LISTED:
        return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
    rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    return (
        f"{len(counts):,}, of {counts[rarest]:,} ({rarest}) to {counts[commonest]:,} ({commonest}) examples"
    )
