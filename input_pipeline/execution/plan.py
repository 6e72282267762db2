"""The host's cores run the start of a chain, and the devices run the rest under `jit`.

The loader chooses the dividing point when it is made. On every platform, the host runs the chain up to and
including the last of these steps:

- The leading geometric steps on encoded images, which are applied while each image is decoded. The same
  holds for the arrays of an `as_source` object if each has at least 3 MiB and a batch has at least 128 MiB.
- A policy, `gaussian_blur`, `solarize`, `random_rotate`, `random_quarter_turn` or `sample_latents`.
- A `maybe` or `one_of` that contains one of those steps, or that contains only `color_jitter`, `grayscale`
  and `cutout`.
- A `map_numpy`.

On the host, each example pays only for the operations that it drew, and the devices receive uint8 images
unless `normalize` came earlier. Under `jit` on a GPU or TPU, every example would pay for every operation that
it might have drawn. Under `jit` on a CPU, a policy loops over the examples and runs only what each one drew.

The host's kernels take uint8 images with up to four channels, and that applies to paired images too. The
devices take over at a step whose images are of another kind, and at a step that has no kernel, such as
`map_examples`. The exception is `map_numpy`, which always runs on the host. Any earlier steps that have no
kernel then run under `jit` on the host's CPU.

`tokenize` does not move the dividing point, because the host makes the tokens as soon as the text is final.

**Raw batches.** `Loader.raw` returns a batch at the dividing point, with the host's steps already applied.

**On one CPU device,** the host also runs the rest of the chain if that consists only of geometric steps with
at most one resize, `normalize`, and steps on the labels such as `one_hot` and `mixup`. This does not apply to
raw batches.

**With `Loader.on_device`,** the devices run every step.

**Rounding differences.** The random draws and the dtypes are the same wherever a step runs. The pixels of
each step that rounds agree to within one level. So a resize of uint8 arrays can differ by one level between
one CPU device on the one hand, and raw batches, several devices or an accelerator on the other.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from input_pipeline.execution import host
from input_pipeline.execution.checks import check_labels, noise_like, specs_of, trace
from input_pipeline.execution.host import Fields, HostExecutor, Operation
from input_pipeline.execution.text import Tokenize, early_tokenizing
from input_pipeline.execution.warping import Normalize, Target, WarpImages
from input_pipeline.io.resources import decoding_budget
from input_pipeline.native.binding import Filter
from input_pipeline.schema import (
    ANY_LABEL_MAP,
    ANY_PHOTO,
    BYTES,
    Field,
    ImageField,
    Rows,
    infer_kind,
    is_numeric,
)
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import (
    Link,
    Step,
    Transform,
    geometry_of,
    leading_geometry,
    links_after,
    links_of,
    steps_within,
    view_field_name,
)
from input_pipeline.transforms.choices import Choice
from input_pipeline.transforms.color import as_tokens, grayscale, normalize
from input_pipeline.transforms.functions import holds_numbers, map_numpy
from input_pipeline.transforms.geometry import TooSmallError, exact_resize
from input_pipeline.transforms.labels import mixup
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.state import MOST_WHEN_SCALED, ChainError, ChainState, Meaning
from input_pipeline.transforms.text import tokenize
from input_pipeline.transforms.views import Views, without_spatial_fields

_ID = Field((), np.dtype(np.int32))
_NO_VIEW = "", ""  # This is the name and the scope of the batch's own images.
_MOST_CHANNELS = 4  # The kernels that edit and rotate take no more.
# Two unequal sizes, which stand in for images whose sizes are unknown until they are read.
_UNLIKE_SIZES = np.array([[1 << 14, 1 << 13], [1 << 13, 1 << 14]])
_SIZES_CHECKED_IN_BUCKET = 256
# The host crops an object's arrays a few at a time where each, and a batch of them, is this large.
_LARGE_IMAGE_BYTES, _LARGE_BATCH_BYTES = 3 << 20, 128 << 20
_TURNS_IN_BUDGET = 8

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The host's operations for the start of a chain, a branch or a view.

    Attributes:
        source: The loader's source.
        fields: The fields after the operations.
        state: What else is known after them.
        first_example: Returns one example as it reaches the first operation. Given True, it is noise.
        batch_size: The size of the global batch.
        is_padded: Whether the batches are an evaluation's.
        operations: The operations.
        steps: The steps that they apply.
    """

    source: Source
    fields: dict[str, Field]
    state: ChainState
    first_example: Callable[[bool], Rows]
    batch_size: int
    is_padded: bool
    operations: tuple[Operation, ...] = ()
    steps: tuple[Step, ...] = ()

    def then(self, operation: Operation, links: Sequence[Link], fields: Fields, state: ChainState) -> "Plan":
        """Returns the plan with one more operation, which applies `links`."""
        steps = (*self.steps, *(link.step for link in links))
        operations = (*self.operations, operation)
        return dataclasses.replace(self, fields=dict(fields), state=state, operations=operations, steps=steps)

    def nested(self, **changes: Any) -> "Plan":
        """Returns an empty plan for a branch or a view, which starts where this one ends."""
        start: dict[str, Any] = {
            "state": self.state.fork(),
            "first_example": self.example,
            "operations": (),
            "steps": (),
        }
        return dataclasses.replace(self, **start | changes)

    def example(self, is_noise: bool = False) -> Rows:
        """Runs the operations on one example. Only that shows which fields a NumPy function gives."""
        return host.run_on_one_example(self.operations, self.first_example(is_noise))

    def specs(self) -> dict[str, Any]:
        """Returns the shape and dtype of each array in a batch after the operations."""
        return specs_of(self.fields, self.batch_size, with_mask=self.is_padded)


class ChainPlan:
    """A chain that has been checked against its source, and the host's part of it.

    Raises:
        ValueError: A step cannot take what would reach it.

    Attributes:
        read_fields: The fields that are read from the source.
        tokenizing: The operations that make tokens straight after reading.
        start_meaning: What the fields mean before any step.
    """

    def __init__(self, source: Source, transform: Transform, batch_size: int, *, is_padded: bool) -> None:
        links = links_of(transform)
        self.source, self.transform = source, transform
        texts = [step.field for step in steps_within(transform) if isinstance(step, tokenize)]
        is_all_read = _has_function(links)  # A NumPy function sees all the text.
        self.read_fields = host.fields_in_batch(source, source.info.fields if is_all_read else texts)
        self.tokenizing = early_tokenizing(transform, source, self.read_fields) if texts else []
        tokens = {name: field for operation in self.tokenizing for name, field in operation.made.items()}
        fields = self.read_fields | tokens | {"id": _ID}
        state = ChainState.start(fields, Meaning.of_source(source.info))
        state.pixel_range = state.full_range if "image" in fields else None
        state.is_strict = True
        state.kinds |= {name: type(field) for name, field in tokens.items()}
        self.start_meaning = state.meaning
        # Leading `tokenize` steps are done already, so a crop after them can still be applied while decoding.
        leading = tuple(itertools.takewhile(lambda step: isinstance(step, tokenize), transform.steps))
        plan = Plan(source, fields, state, self._read_example, batch_size, is_padded, steps=leading)

        if source.info.encoded:
            plan = _plan_photos(plan, links[len(leading) :])
        elif _has_large_arrays(source, batch_size):
            plan = _plan_warp(plan, links[len(leading) :]) or plan
        # Whole images that reading has put in memory must be made small a few at a time.
        self._reads_in_turns = bool(plan.operations and source.bytes_held)
        if not _has_unfinished_views(plan):
            plan = _plan_preferred(plan, links[len(plan.steps) :])

        device_links = links_after(transform, plan.steps)
        assert device_links is not None
        self._device_links = device_links
        for link in device_links:
            plan = _plan_late_tokens(plan, link.step)
        self._plan = plan
        state = self._plan.state.fork()
        trace(self._device_links, self._plan.specs(), state)
        for warning in dict.fromkeys(state.warnings):
            _log.warning("%s", warning)
        for step in steps_within(transform):
            step.check_source(functools.partial(self._read_example, is_noise=False))
        self._check_labels = check_labels(source, state)

    @property
    def steps_done(self) -> tuple[Step, ...]:
        """The steps that the host applies on every platform."""
        return self._plan.steps

    @property
    def meaning(self) -> Meaning:
        """What the fields mean after those steps."""
        return self._plan.state.meaning

    def host_executor(self, *, may_finish: bool) -> HostExecutor:
        """Builds the executor. `may_finish` says that the batch stays on one CPU device."""
        plan = self._plan
        finished = _plan_tail(plan, self._device_links) if may_finish else None
        operations = (finished or plan).operations
        first = operations[0] if operations else None
        picked = first.picked_fields if first else ()
        read = host.Read(self.source, self.read_fields, self._check_labels, picked)
        head: list[Operation] = [read, *self.tokenizing, *operations[: len(plan.operations)]]
        if self._reads_in_turns:
            count = len(self.tokenizing) + 2
            head[:count] = [host.InTurns(head[:count], functools.partial(_turns_to_read, self.source))]
        return HostExecutor(
            head,
            plan.fields,
            plan.is_padded,
            tail=operations[len(plan.operations) :],
            precompute=functools.partial(_precompute, first),
            is_whole_chain=finished is not None or not self._device_links,
        )

    def _read_example(self, is_noise: bool) -> Rows:
        read = host.Read(self.source, self.read_fields)
        rows = host.run_on_one_example([read, *self.tokenizing], {"id": np.zeros(1, np.int32)})
        if is_noise:
            rows |= {
                name: noise_like(rows[name])
                for name, field in self.read_fields.items()
                if field.is_interpolated
            }
        return rows


def _precompute(operation: Operation | None, rows: Rows, keys: np.ndarray) -> Rows:
    return rows | operation.precompute(rows["id"], keys) if operation else rows


def _steps_in(links: Sequence[Link]) -> Iterator[Step]:
    """Yields the links' steps, and the steps that those hold, at any depth."""
    return steps_within(*(link.step for link in links))


def _has_function(links: Sequence[Link]) -> bool:
    return any(isinstance(step, map_numpy) for step in _steps_in(links))


def _plan_preferred(plan: Plan, links: Sequence[Link]) -> Plan:
    """Extends the plan to the last step that needs or prefers the host, as far as the host can go."""
    best = plan
    while any(step.prefers_host for step in _steps_in(links)):
        longer = _plan_next(plan, links, must_run=_has_function(links))
        if longer is None:
            break
        added = longer.steps[len(plan.steps) :]
        plan, links = longer, links[len(added) :]
        if any(step.prefers_host for step in steps_within(*added)):
            best = plan
        if _has_unfinished_views(plan):
            break
    return best


def _has_unfinished_views(plan: Plan) -> bool:
    return any(isinstance(step, Views) and step.steps_done is not None for step in plan.steps)


def _plan_all(plan: Plan, links: Sequence[Link], *, must_run: bool) -> Plan | None:
    """Extends the plan by all the links. Without `must_run`, it returns None if one has no kernel."""
    while links:
        longer = _plan_next(plan, links, must_run=must_run, must_finish=True)
        if longer is None:
            return None
        plan, links = longer, links[len(longer.steps) - len(plan.steps) :]
    return plan


def _plan_next(
    plan: Plan, links: Sequence[Link], *, must_run: bool, must_finish: bool = False
) -> Plan | None:
    """Extends the plan by one operation, for one or more of the first links.

    Args:
        plan: The plan so far.
        links: The links that remain.
        must_run: Whether to run a step that has no kernel in JAX. Otherwise the result is then None.
        must_finish: Whether the devices cannot be left a part of `views`.
    """
    step = links[0].step
    if isinstance(step, map_numpy):
        return _plan_functions(plan, links)
    if isinstance(step, Views):
        return _plan_views(plan, links, must_run=must_run, must_finish=must_finish)
    plan = _plan_late_tokens(plan, step)
    longer = _plan_warp(plan, links) or _plan_edits(plan, links) or _plan_scaling(plan, links)
    longer = longer or _plan_numpy_step(plan, links) or _plan_choice(plan, links, must_run=must_run)
    return _plan_in_jax(plan, links) if longer is None and must_run else longer


def _plan_late_tokens(plan: Plan, step: Step) -> Plan:
    """Makes the tokens here, if the step is a `tokenize` that comes after a `map_numpy`."""
    if not (isinstance(step, tokenize) and any(isinstance(x, map_numpy) for x in steps_within(*plan.steps))):
        return plan
    operation, state = Tokenize(step, plan.source, plan.fields), plan.state.fork()
    state.kinds |= {name: type(field) for name, field in operation.made.items()}
    return plan.then(operation, [], plan.fields | operation.made, state)


def _plan_tail(plan: Plan, links: Sequence[Link]) -> Plan | None:
    """Extends the plan to the end of the chain, or returns None if the devices should run the rest.

    This is for batches that stay on one CPU device. The kernels read the store in place and write into reused
    memory in one pass, which is far faster than XLA there. The train loop in `train` asks for raw batches
    even on a CPU, because the transform takes under 1% of its step.

    The tail takes at most one step that rounds, so that the batch is within one level of what `jit` would
    give.
    """
    start = plan
    if leading_geometry(links):
        warped = _plan_warp(plan, links, most_blends=1)
        if warped is None:
            return None
        plan, links = warped, links[len(warped.steps) - len(plan.steps) :]
    for link in links:
        # Padding comes between the operations of `start` and these, so there a scaling cannot join those.
        may_fold = not (plan is start and plan.is_padded)
        longer = _plan_scaling(plan, [link], may_fold=may_fold)
        longer = longer or _plan_numpy_step(plan, [link]) or _plan_mixup(plan, link)
        if longer is None:
            return None
        plan = longer
    return plan


def _plan_photos(plan: Plan, links: Sequence[Link]) -> Plan:
    """Plans how photos come to one size: by a user's function, by each view's geometry, or by the chain's."""
    if links and isinstance(links[0].step, map_numpy):
        return _plan_functions(plan, links)
    geometric = _geometry_for_kernels(links)
    rest = links[len(geometric) :]
    chains = {_NO_VIEW: geometric}
    if rest and isinstance(rest[0].step, Views):
        views = rest[0].step
        of_views = {
            (name, scope): [*geometric, *leading_geometry(own)]
            for name in views.names
            for scope, own in views.chains(name, rest[0].identity).items()
        }
        if not any(map(_has_exact_resize, of_views.values())):
            chains = of_views

    source = plan.source
    count = min(len(source), _SIZES_CHECKED_IN_BUCKET) if source.remotes else len(source)
    sizes = None if source.info.is_user_object else source.photo_sizes(np.arange(count))
    photo_sizes = None if sizes is None or source.remotes else source.photo_sizes
    heights, widths = (_UNLIKE_SIZES if sizes is None else sizes).astype(np.int64).T
    _, ids = np.unique(heights << 32 | widths, return_index=True)
    try:
        operation, state = _decoding(plan, chains, heights[ids], widths[ids], photo_sizes)
    except TooSmallError as error:
        raise ValueError(f"{source.paths(ids[error.row])}: {error}") from None
    if _NO_VIEW in chains:
        return plan.then(operation, geometric, plan.fields | operation.made, state)
    decoded = plan.then(operation, geometric, plan.fields, state)
    made = _plan_views(decoded, rest, must_run=_has_function(rest), decoded=operation.made)
    assert made is not None
    return made


def _decoding(
    plan: Plan,
    chains: Mapping[tuple[str, str], Sequence[Link]],
    heights: Any,
    widths: Any,
    photo_sizes: Any = None,
) -> tuple[WarpImages, ChainState]:
    """Builds the operation that decodes photos of these sizes through each chain of geometric links.

    A chain's key is the name of its views, and its own scope.
    """
    sizes = {"image": tuple(_UNLIKE_SIZES[0])}
    if sum(field.is_encoded for field in plan.fields.values()) > 1:  # One example shows their multiples.
        sizes = {
            k: (v["height"][0], v["width"][0]) for k, v in plan.example().items() if plan.fields[k].is_encoded
        }
    elif None not in plan.fields["image"].shape:
        sizes = {}
    sized = {
        k: plan.fields[k]._replace(shape=(*map(int, size), *plan.fields[k].shape[2:]))
        for k, size in sizes.items()
    }
    specs, state = specs_of(plan.fields | sized, plan.batch_size), plan.state.fork()
    for link in itertools.chain(*chains.values()):
        link.step.check_input(specs, state)
    targets = [
        Target.plan(scope, links, heights, widths)._replace(stack=name)
        for (name, scope), links in chains.items()
    ]
    return WarpImages(
        targets, state.spatial_fields(specs), state.box_fields(specs), plan.fields, photo_sizes
    ), state


def _geometry_for_kernels(links: Sequence[Link]) -> list[Link]:
    """Returns the leading geometric links, up to any that would resample an exact resize's floats."""
    geometric = leading_geometry(links)
    for number, link in enumerate(geometric):
        if link.step.resamples and _has_exact_resize(geometric[:number]):
            return geometric[:number]
    return geometric


def _has_exact_resize(links: Sequence[Link]) -> bool:
    return any(isinstance(step, exact_resize) for step in _steps_in(links))


def _plan_warp(plan: Plan, links: Sequence[Link], most_blends: int | None = None) -> Plan | None:
    geometric = _geometry_for_kernels(links)
    if not (geometric and _suits_the_kernels(plan)):
        return None
    specs, state = plan.specs(), plan.state.fork()
    for link in geometric:
        link.step.check_input(specs, state)
    height, width, _ = plan.fields["image"].shape
    target = Target.plan("", geometric, height, width)
    filters = target.geometry.filters
    if most_blends and sum(each.interpolates for each in filters) > most_blends:
        return None
    if Filter.ROTATED_BILINEAR in filters and _most_channels(plan) > _MOST_CHANNELS:
        return None
    operation = WarpImages([target], state.spatial_fields(specs), state.box_fields(specs), plan.fields)
    return _checked_then(plan, operation, geometric, operation.made, state)


def _plan_edits(plan: Plan, links: Sequence[Link]) -> Plan | None:
    edits = list(itertools.takewhile(lambda link: link.step.is_edit, links))
    if not (edits and plan.state.full_range == BYTES and _suits_the_kernels(plan)):
        return None
    if _most_channels(plan) > _MOST_CHANNELS:
        return None
    # The operation goes no further than the first `grayscale`, or than the last edit that prefers the host.
    gray_ends = [n + 1 for n, link in enumerate(edits) if isinstance(link.step, grayscale)]
    edits = edits[: min(gray_ends, default=None)]
    preferred_ends = [n + 1 for n, link in enumerate(edits) if link.step.prefers_host]
    edits = edits[: max(preferred_ends, default=None)]
    specs, state, image = plan.specs(), plan.state.fork(), plan.fields["image"]
    for step in _steps_in(edits):
        step.check_input(specs, state)
    if isinstance(edits[-1].step, grayscale):
        image = image._replace(shape=(*image.shape[:2], 1))
    boxes = state.box_fields(specs) if any(step.moves_pixels for step in _steps_in(edits)) else None
    operation = host.EditImages(edits, state.spatial_fields(specs), boxes, plan.fields | {"image": image})
    return _checked_then(plan, operation, edits, {"image": image}, state)


def _checked_then(
    plan: Plan, operation: Operation, links: Sequence[Link], made: Fields, state: ChainState
) -> Plan:
    """Adds a warp or edits to the plan. It updates the state directly, which is cheaper than tracing."""
    before = plan.specs()
    after = before | specs_of(made, plan.batch_size)
    for step in _steps_in(links):
        step.update_state(before, after, state)
    return plan.then(operation, links, plan.fields | dict(made), state)


def _suits_the_kernels(plan: Plan) -> bool:
    """Returns whether the images are uint8 of shape (H, W, C), and the label maps are integers."""
    if "image" not in plan.fields or plan.state.views:
        return False
    for name, field in _spatial_fields(plan).items():
        is_bytes = field.dtype == np.uint8 and len(field.shape) == 3
        is_integer = field.dtype.kind in "iu" and field.holds_padding
        kind = plan.state.kinds[name]
        if kind.is_spatial and not (is_bytes if kind.is_interpolated else is_integer):
            return False
    return True


def _spatial_fields(plan: Plan) -> dict[str, Field]:
    shared = without_spatial_fields(plan.fields, plan.state)
    return {name: field for name, field in plan.fields.items() if name not in shared}


def _most_channels(plan: Plan) -> int:
    return max(field.shape[2] for field in _spatial_fields(plan).values() if field.is_interpolated)


def _plan_scaling(plan: Plan, links: Sequence[Link], *, may_fold: bool = True) -> Plan | None:
    step = links[0].step
    if type(step) not in (normalize, as_tokens) or step.output_dtype.itemsize != 4:  # A subclass may differ.
        return None
    ranges = {}
    for view, state in (plan.state.views or {"image": plan.state}).items():
        ranges[view] = state.full_range
        ranges |= {
            view_field_name(view, k) if plan.state.views else k: v for k, v in state.paired_ranges.items()
        }
    names = [name for name in ranges if name in plan.fields]
    if any(ranges[name] != BYTES for name in names):
        return None
    last = plan.operations[-1] if plan.operations else None
    if (
        may_fold
        and isinstance(last, WarpImages)
        and not last.is_normalized
        and step.output_dtype == np.float32
    ):
        without_last = dataclasses.replace(plan, operations=plan.operations[:-1])
        return without_last.then(last.with_scaling(step, names), links[:1], *_traced(plan, links[:1]))
    if any(plan.fields[name].dtype != np.uint8 or not plan.fields[name].shape for name in names):
        return None
    fields, state = _traced(plan, links[:1])
    return plan.then(Normalize(step, {name: fields[name] for name in names}), links[:1], fields, state)


def _plan_numpy_step(plan: Plan, links: Sequence[Link]) -> Plan | None:
    if not getattr(links[0].step, "takes_numpy", False):
        return None
    fields, state = _traced(plan, links[:1])
    # A field that is only renamed or reshaped takes no new memory, and has the size that it had.
    sizes_before = {field.nbytes for field in plan.fields.values()}
    made = {name: field for name, field in fields.items() if field.nbytes not in sizes_before}
    return plan.then(host.ApplyInNumpy(links[0], made), links[:1], fields, state)


def _plan_mixup(plan: Plan, link: Link) -> Plan | None:
    dtypes = [plan.fields[name].dtype for name in ("image", "label") if name in plan.fields]
    if type(link.step) is not mixup or plan.is_padded or dtypes != [np.float32] * 2:
        return None
    return plan.then(host.Mixup(link, plan.batch_size), [link], *_traced(plan, [link]))


def _plan_in_jax(plan: Plan, links: Sequence[Link]) -> Plan:
    own = leading_geometry(links) or links[:1]
    fields, state = _traced(plan, own)
    operation = host.RunInJax(own, plan.fields, fields, plan.state, plan.batch_size, plan.is_padded)
    return _noting_scaled_pixels(plan.then(operation, own, fields, state))


def _traced(plan: Plan, links: Sequence[Link]) -> tuple[dict[str, Field], ChainState]:
    """Returns the fields and the state after the links, which must not hold a NumPy function."""
    state = plan.state.fork()
    specs = trace(links, plan.specs(), state)
    text = {name: field for name, field in plan.fields.items() if not is_numeric(field.dtype)}
    made = {name: _field(name, spec, plan, state) for name, spec in specs.items() if name != "mask"}
    return text | made, state


def _field(name: str, rows: Any, plan: Plan, state: ChainState) -> Field:
    """Returns the field that has the shape and dtype of some rows, with the kind that it has in the chain."""
    field = Field(rows.shape[1:], rows.dtype)
    if name in state.kinds:
        return field.as_kind(state.kinds[name])
    if name in plan.fields and plan.fields[name].follows_image:  # It belongs to a view.
        return field.as_kind(type(plan.fields[name]))
    return infer_kind(name, field, {})


def _plan_functions(plan: Plan, links: Sequence[Link]) -> Plan:
    functions = list(itertools.takewhile(lambda link: isinstance(link.step, map_numpy), links))
    state, example = plan.state.fork(), host.example_at(plan.example(), 0)
    for link in functions:
        before = _as_batch(example)
        example = host.call_function(link, example, link.rng(blank_keys()).seeds()[0])
        link.step.update_state(before, _as_batch(example), state)
    fields = {name: Field((), np.dtype(object)) for name in example}
    for name, rows in _as_batch(example).items():
        field = _field(name, rows, plan, state)
        fields[name] = field._replace(dtype=field.in_batch(name).dtype)

    geometric = _geometry_for_kernels(links[len(functions) :])
    if "image" in plan.fields and plan.fields["image"].is_encoded and _gives_photos(fields, geometric):
        state.refuse_fields_left_behind(geometric[0].step.kind, specs_of(fields, 1))
        photos = {
            k: ANY_PHOTO if v.is_interpolated else ANY_LABEL_MAP for k, v in fields.items() if v.is_spatial
        }
        called = plan.then(host.CallFunctions(functions, fields | photos), functions, fields | photos, state)
        warp, state = _decoding(called, {_NO_VIEW: geometric}, *_UNLIKE_SIZES.T)
        in_turns = host.InTurns([called.operations[-1], warp], _turns_of_photos)
        return plan.then(in_turns, [*functions, *geometric], fields | warp.made, state)
    return _noting_scaled_pixels(plan.then(host.CallFunctions(functions, fields), functions, fields, state))


def _as_batch(example: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value)[None] for name, value in example.items() if holds_numbers(value)}


def _gives_photos(fields: Fields, geometric: Sequence[Link]) -> bool:
    """Returns whether a function's images are like photos, and the links bring any size of them to one."""
    if "image" not in fields or fields["image"].shape[2:] != (3,):
        return False
    paired = [field for field in fields.values() if field.is_interpolated]
    if not all(isinstance(field, ImageField) and field.dtype == np.uint8 for field in paired):
        return False
    heights, widths = _UNLIKE_SIZES.T
    try:
        geometry = geometry_of(geometric, heights, widths, blank_keys(len(heights)))
    except ChainError:  # A step takes only some sizes, so the function must give one of those.
        return False
    return not (np.ptp(geometry.height) or np.ptp(geometry.width))


def _noting_scaled_pixels(plan: Plan) -> Plan:
    """Records in the plan's state whether its last operation, a user's function, has scaled the pixels."""
    state = plan.state
    names = [
        k for k in ("image", *state.paired_ranges) if k in plan.fields and plan.fields[k].dtype.kind == "f"
    ]
    if not names or state.full_range != BYTES or state.pixel_range not in (None, BYTES):
        return plan

    def peak_of(rows: Rows) -> float:
        return min(float(np.abs(rows[name]).max(initial=0)) for name in names)

    peak = peak_of(plan.example())
    if peak < MOST_WHEN_SCALED:  # The example may itself be dark, so noise decides if the function takes it.
        with contextlib.suppress(Exception):
            peak = peak_of(plan.example(is_noise=True))
    state.scaled_peak = peak if 0 < peak < MOST_WHEN_SCALED else None
    return plan


def _plan_choice(plan: Plan, links: Sequence[Link], *, must_run: bool) -> Plan | None:
    link = links[0]
    if not isinstance(link.step, Choice) or (plan.state.views and link.step.changes_only_images):
        return None
    branches = []
    for own in link.step.branches(link.identity):
        branch = _plan_all(plan.nested(), own, must_run=must_run)
        if branch is None:
            return None
        branches.append(branch)
    state = plan.state.fork()
    state.join(link.step, [branch.state for branch in branches])
    link.step.common_shapes([branch.specs() for branch in branches])
    fields = {}
    for name in branches[0].fields:
        if any(name not in branch.fields for branch in branches):
            continue
        options = [branch.fields[name] for branch in branches]
        fields[name] = max(options, key=lambda field: field.shape)
        if is_numeric(fields[name].dtype):
            fields[name] = fields[name]._replace(
                dtype=jax.numpy.result_type(*(field.dtype for field in options))
            )
    return plan.then(
        host.Choose(link, [branch.operations for branch in branches], fields), [link], fields, state
    )


def _plan_views(
    plan: Plan,
    links: Sequence[Link],
    *,
    must_run: bool,
    must_finish: bool = False,
    decoded: Fields | None = None,
) -> Plan | None:
    """Plans the host's part of each view.

    `decoded` has, under their scopes, the fields of views whose leading geometry came with decoding.
    """
    link, views = links[0], links[0].step
    views.check_input(plan.fields, plan.state)
    must_finish = must_finish or _has_function(links[1:])
    spatial, shared = _spatial_fields(plan), without_spatial_fields(plan.fields, plan.state)
    operations: dict[str, dict[str, Sequence[Operation]]] = {name: {} for name in views.names}
    made: dict[str, Field] = {}
    state, steps_done = plan.state.fork(), []
    for name, count in zip(views.names, views.counts, strict=True):
        for scope, own in views.chains(name, link.identity).items():
            start = plan.nested(first_example=_view_example(plan, scope, spatial, shared))
            if decoded:
                start = start.nested(fields=shared | {k: decoded[scope + k] for k in spatial})
            geometric = leading_geometry(own) if decoded else []
            rest = own[len(geometric) :]
            view = _plan_all(start, rest, must_run=must_run) if must_finish else _plan_preferred(start, rest)
            if view is None:
                return None
            operations[name][scope] = view.operations
            own_fields = {k: v for k, v in view.fields.items() if k not in shared}
            made |= {
                view_field_name(name, k): v._replace(shape=(count, *v.shape)) for k, v in own_fields.items()
            }
            state.views[name], done = view.state, len(geometric) + len(view.steps)
        steps_done.append(done)
    if not (decoded or must_finish or any(steps_done)):
        return None
    begun = views.begun(steps_done)
    operation = host.MakeViews(operations, list(spatial), list(shared), made)
    return plan.then(
        operation, [link if begun.is_finished else link._replace(step=begun)], shared | made, state
    )


def _view_example(plan: Plan, scope: str, spatial: Fields, shared: Fields) -> Callable[[bool], Rows]:
    return lambda is_noise: host.view_input(plan.example(is_noise), scope, spatial, shared)


def _has_large_arrays(source: Source, batch_size: int) -> bool:
    """Returns whether a batch of a user's object's whole images would take too much memory."""
    image = source.info.fields.get("image")
    least_bytes = max(_LARGE_IMAGE_BYTES, _LARGE_BATCH_BYTES / batch_size)
    return source.info.is_user_object and image is not None and image.nbytes >= least_bytes


def _turns_to_read(source: Source, rows: Rows, batches: int) -> Sequence[int]:
    count = len(rows["id"])
    at_once = max(source.rows_at_once(count * batches) // batches, 1)
    return range(at_once, count, at_once)


def _turns_of_photos(rows: Rows, batches: int) -> Sequence[int]:
    """Divides photos so that those of one turn, decoded whole, take a share of the memory budget."""
    held = np.cumsum(3 * rows["image"]["height"].astype(np.int64) * rows["image"]["width"])
    return (np.flatnonzero(np.diff(held * _TURNS_IN_BUDGET // decoding_budget())) + 1).tolist()
