"""Several real processes. INPUT_PIPELINE_ALL_TOPOLOGIES=1 trains every task on every topology."""

import collections
import json
import os
import shutil
import signal

import pytest

from tests import clusters
from tests.helpers import write_idx
from tests.photos import write_classes
from tests.training import logged, saved_bytes, small_command, write_all_data

pytestmark = pytest.mark.slow

TOPOLOGIES = [(1, 1), (1, 8), (2, 2), (4, 1)]
TASKS = "cifar10 transfer lra_mnist color_mnist denoise diffusion vit simclr segmentation siglip detection"


@pytest.fixture
def data_dir(tmp_path):
    return write_all_data(tmp_path / "data")


def test_the_topology_changes_nothing(data_dir, tmp_path):
    photos, seen = write_classes(tmp_path / "photos"), {}
    for topology in TOPOLOGIES:
        usual = "cifar10" if topology in ((1, 1), (2, 2)) else ""
        tasks = TASKS if os.environ.get("INPUT_PIPELINE_ALL_TOPOLOGIES") else usual
        results = clusters.run(["-m", "tests.programs.host", data_dir, photos, tasks], *topology)
        assert all(code == 0 for code, _, _ in results), [errors[-3000:] for _, _, errors in results]
        seen[topology] = [json.loads(output.splitlines()[-1]) for _, output, _ in results]
    (alone,) = seen[1, 1]
    assert alone["loader"]["evaluated"] == [[2, list(range(26))], [1, [0, 1, 2]]]
    for (processes, devices), hosts in seen.items():
        for index, host in enumerate(hosts):
            ours, theirs = host["loader"], alone["loader"]
            assert (ours["batches"], ours["evaluated"]) == (theirs["batches"], theirs["evaluated"])
            assert ours["mixed"] == pytest.approx(theirs["mixed"], abs=1e-6)
            share = slice(index * 16 // processes, (index + 1) * 16 // processes)
            assert ours["read"] == ours["exported"] == theirs["read"][share]
            for name, task in host["tasks"].items():
                expected = alone["tasks"][name]
                gap = max(abs(a / b - 1) for a, b in zip(task["losses"], expected["losses"], strict=True))
                print(f"{name} on {processes} x {devices}: losses differ by at most {gap:.1e}")
                assert gap < 1e-3 and task["count"] == expected["count"]


def test_a_run_survives_sigterm_and_sigkill_and_resumes_on_any_topology(data_dir, tmp_path):
    def command(name, data=data_dir):
        flags = small_command("mnist", data, tmp_path / name, num_steps=90, checkpoint_every=30, log_every=1)[
            2:
        ]
        return ["-m", "tests.programs.recording_main", tmp_path / f"{name}_ids", *flags]

    def losses(name):
        assert [line["step"] for line in logged(tmp_path / name)] == list(range(1, 91))
        return [line["train/loss"] for line in logged(tmp_path / name)]

    def ids(name):
        by_step = collections.defaultdict(list)
        for file in sorted((tmp_path / f"{name}_ids").iterdir()):
            for step, rows in map(json.loads, file.read_text().splitlines()):
                by_step[step] += rows
        return by_step

    alone = clusters.run(command("alone"), 2)
    assert [code for code, _, _ in alone] == [0, 0], alone
    assert "Topology: 2 process(es) x 1" in alone[0][2] and "step" not in alone[1][2]

    with clusters.started(command("broken"), 2) as running:
        running[0].wait_for("step 5/")
        running[1].send_signal(signal.SIGTERM)
        assert [code for code, _, _ in clusters.ended(running)] == [143, 143]
    assert latest_checkpoint(tmp_path / "broken") == logged(tmp_path / "broken")[-1]["step"]

    with clusters.started(command("broken"), 2) as running:
        running[0].wait_for("step 70/")
        running[1].kill()
    moved, saved = shutil.copytree(data_dir, tmp_path / "moved"), latest_checkpoint(tmp_path / "broken")
    for processes in (1, 2, 4):
        shutil.copytree(tmp_path / "broken", tmp_path / f"on{processes}")
        results = clusters.run(command(f"on{processes}", moved), processes)
        assert {code for code, _, _ in results} == {0}, results
        assert ids(f"on{processes}") == {step: rows for step, rows in ids("alone").items() if step >= saved}
        assert losses(f"on{processes}") == pytest.approx(losses("alone"), rel=1e-3)
    assert saved < 90 and saved_bytes(tmp_path / "on2", 90) == saved_bytes(tmp_path / "alone", 90)


def latest_checkpoint(workdir):
    return max(int(path.name) for path in (workdir / "checkpoints").iterdir() if path.name.isdigit())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.seed=1", "seed is 0 on process 0 and 1 on process 1"),
        ("--config.data_dir={}/other", "the train data is '98 examples, digest"),
        ("--config.data_dir={}/missing", "mnist is not in"),
    ],
)
def test_a_host_that_differs_stops_them_all(data_dir, tmp_path, flag, message):
    write_idx(tmp_path / "other", seed=9)
    command = small_command("mnist", data_dir, tmp_path / "run")
    results = clusters.run(command, 2, extra=lambda index: [flag.format(tmp_path)] * index)
    assert all(
        code == 1 and message in errors and "Traceback" not in errors for code, _, errors in results
    ), results
