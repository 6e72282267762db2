#!/usr/bin/env bash
# Installs this checkout's last commit on every host of a TPU slice, and trains there.
# Run it again after a preemption, on a slice of any size, and the run resumes.
#
#   scripts/tpu_pod.sh TPU_NAME ZONE --config=configs/cifar10.py:full --workdir=gs://BUCKET/run
set -euo pipefail

if [ $# -lt 3 ]; then
  sed -n '2,5s/^# \{0,1\}//p' "$0" >&2
  exit 2
fi
tpu=$1
everywhere=(--zone="$2" --worker=all)
shift 2

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git -C "$(dirname "$0")/.." archive --output="$scratch/pipeline.tar" HEAD
gcloud compute tpus tpu-vm scp "$scratch/pipeline.tar" "$tpu:pipeline.tar" "${everywhere[@]}"

# Two steps, because the hosts wait only five minutes for one another, and installs differ by more.
gcloud compute tpus tpu-vm ssh "$tpu" "${everywhere[@]}" --command="
  mkdir -p pipeline && cd pipeline && tar -xf ../pipeline.tar &&
  ${REMOTE_PYTHON:-python3.11} -m venv .venv && .venv/bin/pip install --quiet --editable '.[tpu]'"
gcloud compute tpus tpu-vm ssh "$tpu" "${everywhere[@]}" --command="
  cd pipeline && .venv/bin/python -m train.main $(printf '%q ' "$@")"
