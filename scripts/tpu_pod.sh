#!/usr/bin/env bash
# Trains this checkout's last commit on every host of a TPU slice. The run goes on when you disconnect.
#
#   scripts/tpu_pod.sh TPU_NAME ZONE --config=configs/cifar10.py:full --workdir=gs://BUCKET/run
#   scripts/tpu_pod.sh TPU_NAME ZONE logs [--follow]
#   scripts/tpu_pod.sh TPU_NAME ZONE stop
#
# The first form installs the commit in ~/pipeline on each host, with TensorFlow, and starts the run there. A
# relative path in a flag is relative to that folder. It also works on a single TPU VM. When you run it again:
#
#   - If the same flags are running, it does nothing, and warns if the hosts run another commit.
#   - If other flags are running, it refuses.
#   - If the run was stopped or preempted, it installs what is missing, and resumes from the --workdir.
#   - If only some hosts still run, it ends those, and resumes on all.
#
# A preempted VM gets SIGTERM, and so saves its step, only if Autocheckpoint is on. Otherwise the run resumes
# from its last checkpoint.
#
# `logs` shows the last 40 lines of each host's ~/.pipeline/log. One host reports progress, and the others only
# errors. `stop` sends SIGTERM, and kills whatever has not ended after five minutes.
#
# INPUT_PIPELINE_CACHE, INPUT_PIPELINE_MIRROR and JAX_DEFAULT_MATMUL_PRECISION reach the hosts as you set them.
# The hosts get uv from PyPI, and uv gets Python 3.14, or the version or path in REMOTE_PYTHON.
set -euo pipefail

usage() {
  sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

fail() {
  echo "$*" >&2
  exit 1
}

# Runs a command of tpu_host.sh on every host. It is sent along, so a host needs nothing beforehand.
on_every_host() {
  gcloud compute tpus tpu-vm ssh "$tpu" --zone="$zone" --worker=all \
    --command="$(printf '%q ' bash -c "$host_script" tpu_host.sh "$@")"
}

# Exits if every host is running already, and otherwise leaves them all idle.
clear_the_way() {
  local states
  states=$(on_every_host state "$@")
  if [[ $states == *"<other>"* ]]; then
    fail "$tpu is running another command. See it with: $again logs. End it with: $again stop"
  elif [[ $states != *"<idle>"* ]]; then
    [[ $states == *"<same>"* ]] || fail "The hosts did not say whether they are running. They said: $states"
    [[ $states == *"$commit"* ]] || echo "Warning: they run another commit. To change it, first: $again stop" >&2
    echo "It is running already. Watch it with: $again logs --follow"
    exit
  elif [[ $states == *"<same>"* ]]; then
    echo "Only some hosts are running it. They cannot go on alone, so all will start again."
    on_every_host stop 10
  fi
}

install() {
  if [ -n "$(git -C "$scripts" status --porcelain)" ]; then
    echo "Warning: the hosts get commit ${commit:0:7}, without what you have not committed." >&2
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  git -C "$scripts/.." archive --output="$scratch/pipeline.tar" "$commit"
  gcloud compute tpus tpu-vm scp "$scratch/pipeline.tar" "$tpu:pipeline.tar" --zone="$zone" --worker=all
  on_every_host install "$commit" "${REMOTE_PYTHON:-3.14}" || fail "The install failed, so nothing was started."
}

start() {
  local name launch=("$(date +%s)-$$")
  for name in INPUT_PIPELINE_CACHE INPUT_PIPELINE_MIRROR JAX_DEFAULT_MATMUL_PRECISION; do
    if [ -n "${!name:-}" ]; then launch+=("$name=${!name}"); fi
  done
  [[ $* == *-workdir* ]] || echo "Warning: without --workdir, each start is a new run from step 0." >&2
  commit=$(git -C "$scripts" rev-parse HEAD)
  clear_the_way "$@"
  # Two steps, because the hosts wait only five minutes for one another, and installs differ by more.
  install
  on_every_host start "${launch[@]}" -- "$@" || fail "The run failed as it started."
  echo "Started. Watch it with: $again logs --follow"
}

[ $# -ge 3 ] || usage
command -v gcloud >/dev/null || fail "This needs gcloud. Install Google's Cloud CLI, and run: gcloud auth login"
tpu=$1 zone=$2 scripts=$(dirname "$(readlink -f "$0")")
host_script=$(cat "$scripts/tpu_host.sh")
again=$(printf '%q %q %q' "$0" "$tpu" "$zone")
shift 2
case "$*" in
  logs | "logs --follow") on_every_host "$@" ;;
  stop) on_every_host stop 300 ;;
  -*) start "$@" ;;
  *) usage ;;
esac
