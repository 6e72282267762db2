"""The saved position: one step number, and enough about its stream to refuse another's."""

from collections.abc import Mapping
from typing import Any

from input_pipeline.base.errors import whole_number
from input_pipeline.loading.maker import BatchMaker
from input_pipeline.orders.order import Order, shuffled, unshuffled

FORMAT_VERSION = 1
_DEFAULT = "the default or shuffle=False"
_MEANINGS = {"size": "size (of the source)", "digest": "digest (of the data, split and order)"}


class OtherStreamError(ValueError):
    """A position that was saved from another stream. `fault` says how they differ, and gives no advice."""

    @property
    def fault(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return " ".join(self.args)


def describe(maker: BatchMaker, step: int) -> dict[str, Any]:
    """The orders of release 0.1 go unnamed, as they did there."""
    is_named = maker.order not in (shuffled(), unshuffled())
    return _compared(maker, step) | ({"order": maker.order.name} if is_named else {})


def _compared(maker: BatchMaker, step: int) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "step": step,
        "seed": maker.seed,
        "batch_size": maker.batch_size,
        "size": len(maker.source),
        "digest": maker.order.digest(maker.source.digest),
    }


def saved_step(maker: BatchMaker, state: Mapping[str, Any]) -> int:
    """The step that `state` holds, provided that it was saved from `maker`'s stream."""
    ours = _compared(maker, step=0)
    if isinstance(state, Mapping) and state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"The position has format version {state['version']!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade flax-input-pipeline."
        )
    if not isinstance(state, Mapping) or not ours.keys() <= state.keys():
        raise ValueError(f"That is not a saved position. Pass get_state()'s dict of {', '.join(ours)}.")
    differences = [
        f"{_MEANINGS.get(key, key)} was {state[key]!r} and is now {value!r}"
        for key, value in ours.items()
        if key != "step" and state[key] != value
    ]
    if differences:
        orders = state.get("order", _DEFAULT), describe(maker, 0).get("order", _DEFAULT)
        if state["digest"] != ours["digest"] and orders[0] != orders[1]:
            differences.insert(0, "order was {} and is now {}".format(*orders))
        fault = f"The position was saved from another stream: {'; '.join(differences)}."
        raise OtherStreamError(fault, _advice(state, ours, maker.order))
    return whole_number("The saved step", state["step"])


def _advice(saved: Mapping[str, Any], ours: Mapping[str, Any], order: Order) -> str:
    """Most orders are the same at any batch size, so a place in one carries over, but a step does not."""
    same_order = not order.depends_on_batch_size and all(
        saved[key] == ours[key] for key in ("seed", "size", "digest")
    )
    if not (same_order and all(isinstance(saved[key], int) for key in ("step", "batch_size"))):
        return "Build the loader as it was. This one's order is another, so no step of it goes on from there."
    step, repeated = divmod(saved["step"] * saved["batch_size"], ours["batch_size"])
    cost = f", which repeats the last {repeated:,} example(s)" if repeated else ""
    return f"Build the loader as it was, or go on from the same example with iterate(start={step}){cost}."
