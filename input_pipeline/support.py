"""What a train loop needs beside batches. Ours uses these, and nothing that is not public."""

from input_pipeline.formats.dataset import remove_from_cache
from input_pipeline.formats.listing import photos_under
from input_pipeline.formats.load import is_path
from input_pipeline.formats.named.catalogue import NAMES
from input_pipeline.images.contact_sheet import class_colours, contact_sheet, painted
from input_pipeline.io.buckets import (
    address_of,
    fetch_file,
    local_path,
    names_in,
    publish_file,
    shown,
    write_file,
)
from input_pipeline.loading.iterator import OtherStreamError
from input_pipeline.schema import AmbiguityError, unknown_name, whole_number
from input_pipeline.sources.source import is_split_string
from input_pipeline.sources.split import count_shared
from input_pipeline.transforms.serialization import (
    info_from_json,
    info_to_json,
    transform_from_json,
    transform_to_json,
)

__all__ = [
    "address_of",
    "fetch_file",
    "local_path",
    "names_in",
    "publish_file",
    "shown",
    "write_file",
]  # files
__all__ += [
    "NAMES",
    "count_shared",
    "is_path",
    "is_split_string",
    "photos_under",
    "remove_from_cache",
]  # data sets
__all__ += ["AmbiguityError", "OtherStreamError", "unknown_name", "whole_number"]  # errors
__all__ += ["info_from_json", "info_to_json", "transform_from_json", "transform_to_json"]
__all__ += ["class_colours", "contact_sheet", "painted"]
