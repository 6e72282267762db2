"""Choosing the steps that the host runs: up to the last that prefers it, if it can do all before that."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from input_pipeline.execution.host.functions import CallFunctions, called, example_at, seeds_of
from input_pipeline.execution.host.stages import EditArrays, HostStage, MakeViews, WarpArrays, one_view
from input_pipeline.execution.scale_check import check_scale, is_dark, noise_images
from input_pipeline.execution.stage import Stage
from input_pipeline.schema import BYTES, Field, ImageField, Kind, LabelMapField, Range, Rows
from input_pipeline.transforms.base import Step, steps_within
from input_pipeline.transforms.color import grayscale
from input_pipeline.transforms.flow import Flow, MisfitError
from input_pipeline.transforms.functions import map_numpy
from input_pipeline.transforms.links import Link, split_geometric
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.view_fields import name_in_batch, without_originals
from input_pipeline.transforms.views import Views

_MOST_CHANNELS = 4

_log = logging.getLogger(__name__)


class Hosted(NamedTuple):
    stages: list[HostStage]
    steps: list[Step]  # those that they do
    fields: dict[str, Field]  # after them
    full: Range | None


@dataclasses.dataclass(frozen=True)
class Planner:
    """`sample` gives one example as it reaches the links. A NumPy function's fields are learnt from it."""

    roles: Mapping[str, Kind]
    threads: int | None
    sample: Callable[[], Rows]

    def plan(self, links: Sequence[Link], fields: Mapping[str, Field], full: Range | None) -> Hosted:
        done = worth_it = Hosted([], [], dict(fields), full)
        while any(step.prefers_host for link in links for step in steps_within(link.step)):
            if not (more := self.after(done.stages).first_stage(links, done.fields, done.full)):
                break
            done, links = (
                Hosted(done.stages + more.stages, done.steps + more.steps, *more[2:]),
                links[len(more.steps) :],
            )
            if isinstance(more.steps[-1], Views):
                return done
            worth_it = done if more.steps[-1].prefers_host else worth_it
        return worth_it

    def after(self, stages: Sequence[Stage]) -> "Planner":
        def sample() -> Rows:
            rows = self.sample()
            for stage in stages:
                rows = stage(rows, blank_keys())
            return rows

        return dataclasses.replace(self, sample=sample)

    def first_stage(
        self, links: Sequence[Link], fields: dict[str, Field], full: Range | None
    ) -> Hosted | None:
        if isinstance(step := links[0].step, map_numpy):
            own = leading_functions(links)
            stage = CallFunctions(own, self.tried(links, full), self.roles, self.threads, None)
            return hosting(own, stage, fields, full)
        if isinstance(step, Views):
            return self.views(links[0], fields, full)
        if not (full == BYTES and self._suits_the_loops(fields)):
            return None
        if step.is_geometric:
            own, kind = list(split_geometric(links)[0]), WarpArrays
        elif not (own := self._leading_edits(links)):
            return None
        else:
            kind = EditArrays  # type: ignore[assignment]
        self._admit(own, fields)
        return hosting(own, kind(own, fields, self.roles, self.threads), fields, full)

    def tried(self, links: Sequence[Link], full: Range | None) -> Rows:
        """What the leading functions make of one example."""
        own, rows = leading_functions(links), self.sample()
        made = called(own, rows, 0, seeds_of(own, blank_keys()))
        has_taker = any(step.takes_bytes for step in steps_within(*(link.step for link in links)))
        has_floats = "image" in made and made["image"].dtype.kind == "f"
        if has_taker and full == BYTES and has_floats and is_dark(made["image"]):
            self._check_scale(links, rows, made)
        return made

    def _check_scale(self, links: Sequence[Link], rows: Rows, made: Rows) -> None:
        """Tries the leading functions again on noise, as the example in `rows` may itself be dark."""
        own = leading_functions(links)
        with contextlib.suppress(Exception):  # then the real example decides
            image = example_at(rows, 0)["image"]
            noise = noise_images((1, *image.shape), image.dtype)
            made = called(own, rows | {"image": noise}, 0, seeds_of(own, blank_keys()))
        if is_dark(made["image"]):
            batch = {name: values[None] for name, values in made.items()}
            check_scale(links[len(own) :], batch | {"id": rows["id"]}, self.roles)

    def _suits_the_loops(self, fields: Mapping[str, Field]) -> bool:
        images = [fields[name] for name, role in self.roles.items() if role is ImageField and name in fields]
        maps = [fields[name] for name, role in self.roles.items() if role is LabelMapField and name in fields]
        are_bytes = all(
            x.dtype == np.uint8 and len(x.shape) == 3 and x.shape[2] <= _MOST_CHANNELS for x in images
        )
        return "image" in fields and are_bytes and all(each.dtype.kind in "iu" for each in maps)

    @staticmethod
    def _leading_edits(links: Sequence[Link]) -> list[Link]:
        """They stop after a `grayscale`, and after the last that prefers the host."""
        edits = list(itertools.takewhile(lambda link: link.step.is_edit, links))
        grays = [n + 1 for n, link in enumerate(edits) if isinstance(link.step, grayscale)]
        edits = edits[: min(grays, default=None)]
        return edits[: max((n + 1 for n, link in enumerate(edits) if link.step.prefers_host), default=None)]

    def _admit(self, links: Sequence[Link], fields: Mapping[str, Field]) -> None:
        flow = Flow(BYTES, BYTES, self.roles, is_strict=True)
        batch: Any = {
            name: jax.ShapeDtypeStruct((1, *shape), dtype) for name, (shape, dtype) in fields.items()
        }
        flow.moving(batch)
        for step in steps_within(*(link.step for link in links)):
            step.admit(batch, flow)
        for warning in dict.fromkeys(flow.warnings):
            _log.warning("%s", warning)

    def views(
        self,
        link: Link,
        fields: dict[str, Field],
        full: Range | None,
        decoded: Mapping[str, dict[str, Field]] = {},
    ) -> Hosted | None:
        """`decoded` has, by their scopes, the fields of views that have had their leading geometry."""
        step, stages, counts, made = (
            link.step,
            dict[str, dict[str, list[HostStage]]](),
            [],
            dict[str, Field](),
        )
        step.admit(fields, Flow(full, full))
        shared = without_originals(fields, self.roles)
        for name, count in zip(step.names, step.counts, strict=True):
            for view in step.each(name, link.rng(blank_keys()).identity):
                geometric, rest = split_geometric(view.links) if decoded else ([], view.links)
                planner = self._within(view.scope if decoded else "", shared)
                hosted = planner.plan(rest, fields | decoded.get(view.scope, {}), full)
                stages.setdefault(name, {})[view.scope] = hosted.stages
            if hosted.full != full:
                raise MisfitError(f"The view {name!r} turns deep images into uint8. Do that before views.")
            counts.append(len(geometric) + len(hosted.steps))
            own = {k: v for k, v in hosted.fields.items() if k not in shared}
            made |= {
                name_in_batch(name, k): Field((count, *shape), dtype) for k, (shape, dtype) in own.items()
            }
        if not (decoded or any(counts)):
            return None
        stage = MakeViews(stages, shared | made, self.roles, self.threads, decoded=bool(decoded))
        return Hosted([stage], [step.begun(counts)], stage.fields, full)

    def _within(self, scope: str, shared: Mapping[str, Field]) -> "Planner":
        def sample() -> Rows:
            rows = self.sample()
            return one_view(rows, scope, self.roles) | {name: rows[name] for name in shared}

        return dataclasses.replace(self, sample=sample)


def leading_functions(links: Sequence[Link]) -> list[Link]:
    return list(itertools.takewhile(lambda link: isinstance(link.step, map_numpy), links))


def hosting(
    links: Sequence[Link], stage: HostStage, before: Mapping[str, Field], full: Range | None
) -> Hosted:
    """Images that it has turned into uint8 are on 0 to 255 from there on."""
    had_bytes, has_bytes = ("image" in x and x["image"].dtype == np.uint8 for x in (before, stage.fields))
    return Hosted(
        [stage], [link.step for link in links], stage.fields, BYTES if has_bytes > had_bytes else full
    )
