"""How photos come to one size: by the chain's leading geometry, each view's, or a user's function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.execution.decoding import Decode
from input_pipeline.execution.host.functions import CallFunctions
from input_pipeline.execution.host.planning import Hosted, Planner, leading_functions
from input_pipeline.execution.photo_plan import PlanPhotos, give_one_size
from input_pipeline.execution.reading import InTurns, Read
from input_pipeline.execution.stage import Stage
from input_pipeline.schema import BYTES, Field
from input_pipeline.sources.source import Source
from input_pipeline.transforms.links import Link, split_geometric
from input_pipeline.transforms.views import Views


class Decoded(NamedTuple):
    stages: list[Stage]  # from ids
    hosted: Hosted  # the steps that those do, and any stages that must follow at once


def photo_stages(
    source: Source, links: Sequence[Link], read: Read, fields: dict[str, Field], planner: Planner, rows: int
) -> Decoded:
    """`planner` has no stages yet. `rows` is how many examples may be in the making at once."""
    (geometric, rest), threads = split_geometric(links), planner.threads

    def reading(decode: Stage, plans: Sequence[PlanPhotos] = ()) -> list[Stage]:
        if source.rows_at_once(rows) < rows:
            return [InTurns(source, read, decode)]
        return [*(plan for plan in plans if plan.knows_sizes), read, decode]

    if functions := leading_functions(links):
        first, then = planner.after([read]).tried(links, BYTES), None
        following, _ = split_geometric(links[len(functions) :])
        is_rgb = "image" in first and (first["image"].dtype, first["image"].shape[2:]) == (np.uint8, (3,))
        if is_rgb and give_one_size(following):
            then = Decode(source.info, [PlanPhotos(source, following, any_size=True)], threads)
        call = CallFunctions(functions, first, planner.roles, threads, then)
        steps = [link.step for link in (*functions, *(following if then else ()))]
        return Decoded(reading(call), Hosted([], steps, call.fields, BYTES))
    steps = [link.step for link in geometric]
    if not (rest and isinstance(views := rest[0].step, Views) and source.info.encoded):
        decode = Decode(source.info, plans := [PlanPhotos(source, geometric)], threads)
        return Decoded(reading(decode, plans), Hosted([], steps, fields | decode.fields, BYTES))
    plans = []
    for name in views.names:
        for view in views.each(name, rest[0].rng(np.empty(0)).identity):
            own = [*geometric, *split_geometric(view.links)[0]]
            plans.append(
                plans[-1].like(own, view.scope) if view.number else PlanPhotos(source, own, view.scope)
            )
    stages = reading(decode := Decode(source.info, plans, threads), plans)
    decoded = {plan.scope: decode.fields_of(plan) for plan in plans}
    hosted = planner.after(stages).views(rest[0], fields, BYTES, decoded)
    assert hosted
    return Decoded(stages, hosted._replace(steps=[*steps, *hosted.steps]))
