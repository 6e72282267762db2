"""Formats the figures as Markdown."""

import platform
from collections.abc import Mapping, Sequence

import jax

from benchmarks.accelerator.agreement import Agreement
from benchmarks.accelerator.configs import Row
from input_pipeline.io.resources import usable_cores
from train import shipped_config


def machine(seconds: float) -> str:
    warning = "**JAX found no GPU or TPU.** " if jax.default_backend() == "cpu" else ""
    return (
        f"{warning}{jax.process_count()} process(es) x {jax.local_device_count()} device(s) of kind "
        f"{jax.devices()[0].device_kind}, {usable_cores()} cores, Python {platform.python_version()}, "
        f"JAX {jax.__version__}. It took {seconds:.0f} s.\n"
    )


def configs(names: Sequence[str], rows: Mapping[str, Row]) -> str:
    lines = [
        "| Config | Data | Batch | Against the CPU's batches | Steps a second | Input wait "
        "| With one batch held | Fed / held | With the data on the devices | That / fed |",
        "|---|---|--:|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name in names:
        cells = _cells(rows[name]) if name in rows else ["**not reached:** raise `--minutes`"]
        lines.append(f"| `{name}` | {' | '.join([*cells, *[''] * (9 - len(cells))])} |")
    return "\n".join(lines) + "\n"


def _cells(row: Row) -> list[str]:
    own = shipped_config(row.name).batch_size
    cells = [row.data, f"{row.batch_size:,}" + (f", not {own:,}" if own != row.batch_size else "")]
    if row.rates is None:
        return [*cells, failure(row.fault)]
    fed, held = row.rates.fed.steps_per_second, row.rates.held.steps_per_second
    wait = f"{row.rates.fed.input_wait:.2%}"
    cells += [str(row.agreement), f"{fed:,.2f}", wait, f"{held:,.2f}", f"{fed / held:.2f}"]
    if row.rates.on_device is None:
        return [*cells, "not for photos"]
    on_device = row.rates.on_device.steps_per_second
    return [*cells, f"{on_device:,.2f}", f"{on_device / fed:.2f}"]


def failure(fault: str) -> str:
    """Returns a cell with the first line of an error."""
    reason = fault.splitlines()[0][:200].replace("|", "/").replace("`", "'")
    return f"**failed:** `{reason}`"


def transforms(agreements: Mapping[str, Agreement]) -> str:
    each = "; ".join(f"{name}: {agreement}" for name, agreement in agreements.items())
    return f"Other transforms, against the CPU's. {each}.\n"


def photos(rates: Mapping[int, float], data: str, batch_size: int) -> str:
    lines = [f"| Threads | Photos a second ({data}; batch {batch_size:,}) | Against one |", "|--:|--:|--:|"]
    lines += [f"| {threads} | {rate:,.0f} | {rate / rates[1]:.2f}x |" for threads, rate in rates.items()]
    return "\n".join(lines) + "\n"
