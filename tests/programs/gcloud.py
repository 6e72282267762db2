"""A stand-in for `gcloud compute tpus tpu-vm ssh|scp`, whose hosts are the folders in $STAND_IN_SLICE.

As gcloud does when a connection drops, it runs each command twice. As ssh does, it passes on few
variables, waits for the command's output to close, and hangs up on what is left.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("words", nargs="+")
parser.add_argument("--zone", required=True)
parser.add_argument("--worker", required=True, choices=["all"])
parser.add_argument("--command")
args = parser.parse_args()
homes = sorted(Path(os.environ["STAND_IN_SLICE"]).iterdir())


def ssh(home):
    variables = json.loads((home / "variables.json").read_text()) | {"HOME": str(home)}
    command = ["bash", "-c", args.command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=home, env=variables, start_new_session=True, text=True, **pipes
    ) as shell:
        output, errors = shell.communicate()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGHUP)
    print(output, end="", flush=True)
    print(errors, end="", file=sys.stderr, flush=True)
    return shell.returncode


match args.words:
    case ["compute", "tpus", "tpu-vm", "scp", file, target]:
        for home in homes:
            shutil.copy(file, home / target.partition(":")[2])
    case ["compute", "tpus", "tpu-vm", "ssh", _]:
        with ThreadPoolExecutor(2 * len(homes)) as pool:
            sys.exit(max(pool.map(ssh, homes * 2)))
    case _:
        sys.exit(f"The stand-in does not know {args.words}.")
