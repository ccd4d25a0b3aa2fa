#!/usr/bin/env bash
# Trains on every worker of a TPU slice. SIGTERM or Ctrl-C to this script saves and stops them.
# Each worker has jaxllm in TPU_DIR (from its home folder), installed for TPU_PYTHON (from there).
set -u
options=()
while [[ $# -gt 0 && ! $1 =~ ^--config($|[=.]) ]]; do
    options+=("$1")
    shift
done
if (($# == 0 || ${#options[@]} == 0)); then
    echo "usage: $0 TPU [GCLOUD_OPTION ...] --config=RECIPE [--config.KEY=VALUE ...]" >&2
    exit 2
fi
ssh=(gcloud compute tpus tpu-vm ssh "${options[@]}" --worker=all)

# SSH carries no signals, so each worker notes its process id for a second connection to use.
note=/tmp/jaxllm-$$-$RANDOM.pid
folder=$(printf %q "${TPU_DIR:-jaxllm}")
train=$(printf '%q ' "${TPU_PYTHON:-.venv/bin/python}" -m jaxllm.train "$@")
stop() { "${ssh[@]}" --command="kill -TERM \$(cat $note)" </dev/null; }

set -m # a process group of its own, which Ctrl-C does not reach
"${ssh[@]}" --command="cd $folder && echo \$\$ >$note && exec $train" </dev/null &
set +m
trap stop TERM INT HUP
while kill -0 $! 2>/dev/null; do wait $!; done # a signal ends `wait`
wait $!
