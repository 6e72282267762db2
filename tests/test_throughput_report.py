"""The reports of benchmarks.throughput are conservative, and can be redrawn from saved results."""

from xml.etree import ElementTree

from benchmarks import report
from benchmarks.workloads import OURS


def run(ours, **peers):
    return {name: report.Result([rate], 1.0, 100.0) for name, rate in {OURS: ours, **peers}.items()}


RUNS = {
    "mnist": [
        {**run(900, PyTorch=300, SPDL=100, limit=5000), "FFCV": "not run: not installed"},
        run(800, PyTorch=200, SPDL=400),
    ],
    "lra": [run(900, limit=5000)],
}


def test_the_chart_shows_the_worst_run_against_the_fastest_peer_and_skips_a_workload_without_one():
    texts = ["".join(each.itertext()) for each in ElementTree.fromstring(report.chart(RUNS))]
    assert [text for text in texts if " vs " in text] == ["2.0x vs SPDL"]
    assert report.headline_table(RUNS).splitlines()[2:] == ["| MNIST: normalize | 800 | 2.0x |  |"]


def test_saved_runs_are_read_back_unchanged(tmp_path):
    report.save_runs(tmp_path / "runs.json", RUNS)
    assert report.read_runs(tmp_path / "runs.json") == RUNS
