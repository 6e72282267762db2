"""scripts/tpu_pod.sh, through stand-ins for gcloud and uv, on two folders that stand for hosts."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT, write_files, write_idx
from tests.training import logged, small_command

pytestmark = pytest.mark.slow

GCLOUD = f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/programs/gcloud.py" "$@"\n'
# It installs nothing: the new environment's Python is $PYTHON.
UV = """#!/bin/sh
echo "$*" >>"$HOME/uv_calls"
mkdir -p venv/bin
printf '#!/bin/sh\\nexec %s "$@"\\n' "$PYTHON" >venv/bin/python && chmod +x venv/bin/python
"""
# In place of Python, where a test is about the script alone.
IDLER = """#!/bin/sh
printf '%s\\n' "$INPUT_PIPELINE_CACHE" "$@" >"$HOME/given"
case "$*" in *--typo*) echo "Unknown flag" && exit 1 ;; *--brief*) exit 0 ;; esac
exec sleep 100
"""


class Slice:
    def __init__(self, folder, python):
        self.checkout, self.homes = folder / "my checkout", [folder / f"hosts/{n}" for n in range(2)]
        for name in ("input_pipeline", "models", "train", "configs", "scripts"):
            shutil.copytree(ROOT / name, self.checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
        script = self.checkout / "scripts/tpu_host.sh"  # a start that goes well need not be watched so long
        script.write_text(script.read_text().replace("ends_within 10 ", "ends_within 2 "))
        self.git("init")
        self.commit()
        write_files(folder / "bin", {"gcloud": GCLOUD.encode(), "uv": UV.encode(), "idler": IDLER.encode()})
        for file in (folder / "bin").iterdir():
            file.chmod(0o755)
        path = f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        self._variables = {"PATH": path, "STAND_IN_SLICE": str(folder / "hosts")}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        # A TPU's hosts learn of one another from a metadata server. These are told as Slurm's are.
        shared = {
            "PATH": path,
            "PYTHON": python,
            "JAX_PLATFORMS": "cpu",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        shared |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
        shared |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
        for number, home in enumerate(self.homes):
            own = {"SLURM_PROCID": str(number), "SLURM_LOCALID": "0"}
            write_files(home, {"variables.json": json.dumps(shared | own).encode()})

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *who, *arguments], cwd=self.checkout, check=True, capture_output=True)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message=test")

    def script(self, *arguments, code=0):
        command = [self.checkout / "scripts/tpu_pod.sh", "my-tpu", "a-zone", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, env=os.environ | self._variables, timeout=400, **output)
        assert result.returncode == code, result.stdout
        return result.stdout

    def read(self, name):
        return [(home / name).read_text() for home in self.homes]

    def wait_for(self, text):
        deadline = time.monotonic() + 400
        while not any(text in log.rpartition("Started ")[2] for log in self.read(".pipeline/log")):
            assert time.monotonic() < deadline and "Ended with code 1." not in str(
                self.read(".pipeline/log")
            ), self.read(".pipeline/log")
            time.sleep(0.05)


@pytest.fixture
def pod(tmp_path, request):
    yield (pod := Slice(tmp_path, request.param))
    pod.script("stop")


@pytest.mark.parametrize("pod", [sys.executable], indirect=True, ids=[""])
def test_a_real_run_starts_once_stops_and_resumes(pod, tmp_path):
    write_idx(tmp_path / "data")
    run, changes = tmp_path / "the run", {"num_steps": 10**7, "checkpoint_every": 10**7, "log_every": 1}
    flags = small_command("mnist", tmp_path / "data", run, **changes)[2:]
    assert "Started." in pod.script(*flags)
    pod.wait_for("step 3/")
    processes = pod.read(".pipeline/pid")
    assert "running already" in pod.script(*flags) and pod.read(".pipeline/pid") == processes

    assert "Stopped by SIGTERM" in pod.script("stop") and pod.read(".pipeline/status") == ["143\n"] * 2
    (saved,) = (int(path.name) for path in (run / "checkpoints").iterdir())
    pod.script(*flags)
    pod.wait_for(f"step {saved + 3}/")
    pod.script("stop")
    first, second = pod.read(".pipeline/log")
    assert f"Resuming at step {saved}:" in first and first.count("Topology: 2 process(es)") == 2
    assert first.count("Started ") == second.count("Started ") == 2
    steps = [line["step"] for line in logged(run)]
    assert steps == list(range(1, len(steps) + 1)) and f"step {steps[-1]}/" in pod.script("logs")
    assert (tmp_path / "cache/stores/mnist").is_dir()


@pytest.mark.parametrize("pod", ["idler"], indirect=True)
def test_flags_arrive_as_typed_and_a_new_commit_replaces_only_the_old(pod, tmp_path, monkeypatch):
    flags = ["--brief", "--workdir=a b;$(touch x)'\"`*", "--config.widths=(1, 2)", ""]
    monkeypatch.setenv("INPUT_PIPELINE_CACHE", "/mnt/my disk/$cache")
    assert "No run" in pod.script("logs") and "Nothing is running" in pod.script("stop")
    for _ in range(2):
        pod.script(*flags)
    assert pod.read("given")[1].splitlines() == ["/mnt/my disk/$cache", "-m", "train.main", *flags]
    assert pod.read(".pipeline/log")[0].count("Started ") == 2
    venv, install = pod.read("uv_calls")[0].splitlines()
    assert "--python=3.14" in venv and install.endswith("pipeline[tf,tpu]")

    shutil.rmtree(code := pod.homes[0] / "pipeline")
    assert "each start is a new run" in pod.script("--brief") and (code / "train/main.py").exists()

    write_files(code, {"runs/mine": b"kept"})
    (pod.checkout / "configs/mnist.py").rename(pod.checkout / "configs/my digits.py")
    assert "not committed" in pod.script("--brief") and (code / "configs/mnist.py").exists()
    pod.commit()
    assert "Unknown flag" in pod.script("--typo", code=1)
    assert [(code / name).exists() for name in ("configs/mnist.py", "configs/my digits.py", "runs/mine")] == [
        False,
        True,
        True,
    ]
    assert "ZONE stop" in pod.script("halt", code=2)


@pytest.mark.parametrize("pod", ["idler"], indirect=True)
def test_another_command_is_refused_and_a_half_dead_run_starts_again(pod):
    pod.script("--one")
    before = pod.read(".pipeline/pid")
    assert "running another command" in pod.script("--two", code=1) and pod.read(".pipeline/pid") == before
    (pod.checkout / "new").touch()
    pod.commit()
    assert "run another commit" in pod.script("--one") and pod.read(".pipeline/pid") == before
    os.kill(int(before[1]), signal.SIGKILL)
    pod.wait_for("Ended with code 137.")
    assert "Only some hosts" in pod.script("--one") and not set(before) & set(pod.read(".pipeline/pid"))


@pytest.mark.parametrize("pod", ["idler"], indirect=True)
def test_silence_is_not_taken_for_a_run_and_a_link_to_the_script_works(pod, tmp_path):
    (pod.checkout / "scripts").rename(pod.checkout / "moved")
    (pod.checkout / "scripts").mkdir()
    (pod.checkout / "scripts/tpu_pod.sh").symlink_to("../moved/tpu_pod.sh")
    assert "No run has been started" in pod.script("logs")
    (tmp_path / "bin/gcloud").write_text("#!/bin/sh\nprintf Welcome\n")
    assert "did not say whether they are running. They said: Welcome" in pod.script("--one", code=1)
