"""The figures as Markdown."""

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
        "| `:full` config | Data | Batch | Against the CPU's batches | Steps a second | Input wait "
        "| With one batch held | Fed / held |",
        "|---|---|--:|---|--:|--:|--:|--:|",
    ]
    for name in names:
        cells = _cells(rows[name]) if name in rows else ["**not reached:** raise `--minutes`"]
        lines.append(f"| `{name}` | {' | '.join([*cells, *[''] * (7 - len(cells))])} |")
    return "\n".join(lines) + "\n"


def _cells(row: Row) -> list[str]:
    own = shipped_config(f"{row.name}:full").batch_size
    cells = [row.data, f"{row.batch_size:,}" + (f", not {own:,}" if own != row.batch_size else "")]
    if row.rates is None:
        reason = row.fault.splitlines()[0][:200].replace("|", "/").replace("`", "'")
        return [*cells, f"**failed:** `{reason}`"]
    fed, held = (clock.steps_per_second for clock in row.rates)
    wait = f"{row.rates.fed.input_wait:.2%}"
    return [*cells, str(row.agreement), f"{fed:,.2f}", wait, f"{held:,.2f}", f"{fed / held:.2f}"]


def transforms(agreements: Mapping[str, Agreement]) -> str:
    each = "; ".join(f"{name}: {agreement}" for name, agreement in agreements.items())
    return f"Other transforms, against the CPU's. {each}.\n"


def photos(rates: Mapping[int, float], data: str, batch_size: int) -> str:
    lines = [f"| Threads | Photos a second ({data}; batch {batch_size:,}) | Against one |", "|--:|--:|--:|"]
    lines += [f"| {threads} | {rate:,.0f} | {rate / rates[1]:.2f}x |" for threads, rate in rates.items()]
    return "\n".join(lines) + "\n"
