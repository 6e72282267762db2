"""The one place that decides how a chain runs."""

from input_pipeline.execution.device import OnDevice, Transfer, TransferRaw
from input_pipeline.execution.fused.stages import fuse
from input_pipeline.execution.placement import Placement
from input_pipeline.execution.reading import Pad, Read
from input_pipeline.execution.stage import Stage
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform, links_of, split_geometric


def cut_stages(
    source: Source,
    transform: Transform,
    placement: Placement,
    num_threads: int | None,
    *,
    raw: bool,
    padded: bool,
) -> list[Stage]:
    """The stages from a step's ids, which if `padded` may be -1, to its batch.

    With `raw` they end at the pair that `transform` takes, for the user's own `jit`.
    """
    read = Read(source, num_threads)
    fields, links = read.fields, links_of(transform)
    prepare: list[Stage] = []
    if source.info.encoded:
        from input_pipeline.execution.decoding import Decode  # OpenCV is slow to import

        geometric, links = split_geometric(links)
        prepare.append(decode := Decode(source, geometric, num_threads))
        fields = fields | {"image": decode.field}
    if padded:
        prepare.append(Pad())
    fusable = placement.is_one_cpu and not raw and list(source.info.roles) == ["image"]
    if fusable and (fused := fuse(links, fields, len(placement.rows), padded, num_threads)):
        read = Read(source, num_threads, leave=fused.picks)
        return [*fused.planning, read, *prepare, *fused.host, Transfer(placement)]
    steps_done, roles = len(transform.steps) - len(links), source.info.roles
    if raw:
        return [read, *prepare, TransferRaw(placement, steps_done, roles)]
    # On one CPU device, `jit` takes NumPy rows faster than we can put them.
    transfer = TransferRaw(None if placement.is_one_cpu else placement, steps_done, roles)
    return [read, *prepare, transfer, OnDevice(transform, placement)]
