"""`ip.support` has the helpers that a train loop needs in addition to batches.

They read and write files in buckets, draw images, convert an `Info` or a transform to JSON, coordinate
processes, and check arguments. The `train` package uses only these and the library's other public names, so a
loop of your own can do everything that it does.

It also has these constants:

- `NAMES`: The names of the data sets that `load` knows without TFDS.
- `LATENT_MEAN`, `LATENT_STD`: The names of the two fields in a store of cached latents.
- `AnyPath`: The type of what `as_path` returns, which is a `pathlib.Path` or a `upath.UPath`.
"""

from input_pipeline.execution.device_data import device_memory
from input_pipeline.formats.dataset import remove_from_cache
from input_pipeline.formats.flags import add_load_options, as_flags, load_options
from input_pipeline.formats.listing import photos_under
from input_pipeline.formats.load import OpenDataset, is_path
from input_pipeline.formats.named.catalogue import NAMES
from input_pipeline.images.contact_sheet import class_colours, contact_sheet, outlined, painted, to_rgb
from input_pipeline.io.paths import (
    AnyPath,
    as_path,
    make_gcsfs_patient,
    names_in,
    read_file,
    remove_file,
    write_file,
)
from input_pipeline.loading.iterator import OtherStreamError
from input_pipeline.loading.loader import original_scales
from input_pipeline.loading.processes import coordinator, exchange
from input_pipeline.schema import (
    LATENT_MEAN,
    LATENT_STD,
    AmbiguityError,
    ImageField,
    Kind,
    TensorField,
    ValueMapField,
    holds_latents,
    is_numeric,
    looks_spatial,
    unknown_name,
    whole_number,
)
from input_pipeline.sources.derived import columns_digest
from input_pipeline.sources.roles import with_roles
from input_pipeline.sources.source import Source, is_split_string, without_fields
from input_pipeline.sources.split import count_shared
from input_pipeline.transforms.base import boxes_before, steps_within
from input_pipeline.transforms.geometry import adm_crop, default_antialias
from input_pipeline.transforms.serialization import (
    info_from_json,
    info_to_json,
    transform_from_json,
    transform_to_json,
)
from input_pipeline.transforms.state import Meaning
from input_pipeline.transforms.text import captions_in

__all__ = [
    "LATENT_MEAN",
    "LATENT_STD",
    "NAMES",
    "AmbiguityError",
    "AnyPath",
    "OpenDataset",
    "OtherStreamError",
    "add_load_options",
    "adm_crop",
    "as_flags",
    "as_path",
    "boxes_before",
    "captions_in",
    "class_colours",
    "columns_digest",
    "contact_sheet",
    "coordinator",
    "count_shared",
    "declare_tensors",
    "default_antialias",
    "device_memory",
    "exchange",
    "holds_latents",
    "info_from_json",
    "info_to_json",
    "is_numeric",
    "is_path",
    "is_split_string",
    "load_options",
    "looks_spatial",
    "make_gcsfs_patient",
    "names_in",
    "original_scales",
    "outlined",
    "painted",
    "photos_under",
    "read_file",
    "remove_file",
    "remove_from_cache",
    "steps_within",
    "to_rgb",
    "transform_from_json",
    "transform_to_json",
    "unknown_name",
    "whole_number",
    "without_fields",
    "write_file",
]


def declare_tensors(source: Source) -> Source:
    """Gives the role `"tensor"` to every field that has no role and looks like boxes, keypoints or a mask.

    A loader refuses to crop or flip a source with such a field, because the field would no longer match its
    image. Call this only if you never read those fields. It also gives the role `"value_map"` to each paired
    image that `normalize` would reject because its range is unknown.

    Args:
        source: Any source.

    Returns:
        A source with the same examples and the same digest.
    """
    fields = source.info.fields
    if "image" not in fields:
        return source
    kinds: dict[str, Kind] = {
        name: TensorField
        for name, field in fields.items()
        if not field.role and is_numeric(field.dtype)
        if looks_spatial(name, field.shape, fields["image"].shape)
    }
    has_range = {"image", *dict(Meaning.of_source(source.info).paired_ranges)}
    kinds |= {k: ValueMapField for k, v in fields.items() if isinstance(v, ImageField) and k not in has_range}
    return with_roles(source, kinds)
