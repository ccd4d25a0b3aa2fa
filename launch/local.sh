#!/usr/bin/env bash
# Trains with several processes on this machine. SIGTERM or Ctrl-C saves and stops them.
set -u
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 PROCESSES --config=RECIPE [--config.KEY=VALUE ...]" >&2
    exit 2
fi
count=$1 python=${PYTHON:-python}
shift

if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
else
    mapfile -t gpus < <(compgen -G '/dev/nvidia[0-9]*')
fi
[[ ${JAX_PLATFORMS:-} != cpu ]] || gpus=()
if ((${#gpus[@]} % count)); then
    echo "error: $count processes cannot share ${#gpus[@]} GPUs. Set CUDA_VISIBLE_DEVICES." >&2
    exit 2
fi
share=$((${#gpus[@]} / count))
port=$("$python" -c 'import socket
print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])') || exit

running=()
stop() { kill -TERM "${running[@]}" 2>/dev/null; }
trap stop TERM INT
for ((n = 0; n < count; n++)); do
    if ((share)); then
        JAX_LOCAL_DEVICE_IDS=$(seq -s, $((n * share)) $(((n + 1) * share - 1)))
        export JAX_LOCAL_DEVICE_IDS
    fi
    "$python" -m jaxllm.train \
        --coordinator="127.0.0.1:$port" --num_processes="$count" --process_id="$n" "$@" &
    running[n]=$!
done

status=0
for ((n = 0; n < count; n++)); do
    while kill -0 "${running[n]}" 2>/dev/null; do wait "${running[n]}"; done # a signal ends `wait`
    wait "${running[n]}"
    code=$?
    unset 'running[n]'
    if ((code && !status)); then
        status=$code
        stop
    fi
done
exit "$status"
