#!/usr/bin/env bash
# What tpu_pod.sh runs on each host. gcloud repeats a command whose connection drops, so each may run twice.
set -euo pipefail

code=$HOME/pipeline
own=$HOME/.pipeline
mkdir -p "$code" "$own"
cd "$own"

# A run holds this lock, which the kernel frees however it ends.
is_running() { ! flock --shared --nonblock run.lock true; }
ends_within() { flock --shared --timeout "$1" run.lock true; }
say() { sed --unbuffered "s/^/$HOSTNAME: /"; }

state() {
  if ! is_running; then
    echo "<idle>"
  elif [ "$(cat flags)" = "$(printf '%q ' "$@")" ]; then
    echo "<same> $(cat installed)"
  else
    echo "<other>"
  fi
}

is_installed() {
  [ "$(cat installed)" = "$1" ] && [ -x venv/bin/python ] && (cd "$code" && xargs --delimiter='\n' ls --) <files
} &>/dev/null

install() {
  local commit=$1 python=$2
  exec 8>install.lock && flock 8
  if is_running || is_installed "$commit $python"; then return; fi
  rm -f installed
  # The last commit's files go. What a run or a user put beside them stays.
  if [ -f files ]; then (cd "$code" && xargs --delimiter='\n' rm -f --) <files; fi
  tar --extract --file="$HOME/pipeline.tar" --directory="$code" --verbose --quoting-style=literal | grep -v '/$' >files
  # A TPU VM's own Python is too old for JAX, so uv brings another.
  PATH=$PATH:$own/tools/bin
  command -v uv >/dev/null || python3 -m pip install --quiet --target=tools uv
  uv venv --quiet --clear --python="$python" venv
  uv pip install --quiet --python=venv --compile-bytecode --editable "${code}[tf,tpu]"
  echo "$commit $python" >installed
}

# Takes a name for this launch, NAME=VALUE variables, --, and the flags.
start() {
  local launch=$1
  shift
  while [ "$1" != -- ]; do
    export "${1?}"
    shift
  done
  shift
  exec 8>install.lock && flock 8
  if [ "$(cat launch 2>/dev/null)" != "$launch" ] && ! is_running; then
    echo "$launch" >launch
    detach "$@"
  fi
  exec 8>&-
  # A mistyped flag shows within seconds, and is better reported here than found in the log.
  if ends_within 10 && [ "$(cat status 2>/dev/null)" != 0 ]; then
    tail --lines=20 log | say >&2
    exit 1
  fi
}

detach() {
  exec 9>run.lock && flock 9
  rm -f pid status
  printf '%q ' "$@" >flags
  echo "Started $(date --utc '+%F %T') UTC: train.main $(cat flags)" >>log
  # shellcheck disable=SC2016
  setsid bash -c '
    (cd "$0" && exec "$OLDPWD/venv/bin/python" -m train.main "$@") &
    echo $! >pid
    wait $!
    echo $? >status
    echo "Ended with code $(cat status)."' "$code" "$@" </dev/null >>log 2>&1 8>&- &
  exec 9>&-
  while [ ! -s pid ] && is_running; do sleep 0.05; done
}

# SIGTERM has the run save its step. What has not ended after $1 seconds is killed.
stop() {
  if ! is_running; then
    echo "Nothing is running." | say
    return
  fi
  kill -TERM "$(cat pid)" 2>/dev/null || true
  if ! ends_within "$1"; then
    kill -KILL "$(cat pid)" 2>/dev/null || true
    ends_within 60
  fi
  tail --lines=2 log | say
}

logs() {
  if [ -f log ]; then tail --lines=40 "$@" log; else echo "No run has been started."; fi | say
}

"$@"
