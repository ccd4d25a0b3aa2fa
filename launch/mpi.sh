#!/usr/bin/env bash
# Trains under Open MPI 4 or 5. SIGTERM or Ctrl-C to this script saves and stops the ranks.
set -u
options=()
while [[ $# -gt 0 && ! $1 =~ ^--config($|[=.]) ]]; do
    options+=("$1")
    shift
done
if (($# == 0)); then
    echo "usage: $0 [MPIRUN_OPTION ...] --config=RECIPE [--config.KEY=VALUE ...]" >&2
    exit 2
fi
# By default mpirun may confine a rank, with all of JAX's threads, to one core.
[[ ${options[*]} == *-bind-to* ]] || options+=(--bind-to none)

# Rank 0 is the coordinator, and need not be on this machine.
if [[ -z ${JAX_COORDINATOR_ADDRESS:-} ]]; then
    # shellcheck disable=SC2016
    ask='[ "$OMPI_COMM_WORLD_RANK" != 0 ] || echo "coordinator=$(hostname)"'
    answer=$(mpirun "${options[@]}" sh -c "$ask" </dev/null) || exit
    if [[ ! $answer =~ coordinator=([[:alnum:]._-]+) ]]; then
        echo "error: rank 0 did not name its host. Set JAX_COORDINATOR_ADDRESS=HOST:PORT." >&2
        exit 1
    fi
    port=${JAX_COORDINATOR_PORT:-$((61440 + RANDOM % 4096))}
    export JAX_COORDINATOR_ADDRESS=${BASH_REMATCH[1]}:$port
fi

# By name, so that no token shows in the command line.
wanted='^((JAX|XLA|NCCL|HF|WANDB|GOOGLE)_.*|(PYTHON|LD_LIBRARY_)?PATH|XDG_CACHE_HOME)$'
for name in $(compgen -e); do
    [[ ! $name =~ $wanted ]] || options+=(-x "$name")
done

# On SIGTERM mpirun kills the ranks within seconds, saved or not. It only forwards SIGUSR1, so we
# send that, and a shell around each rank turns it back into SIGTERM. The trainer's arguments
# travel quoted in one word, as mpirun would read some of them, such as a colon, as its own.
rank="trap '' USR1
$(printf '%q ' "${PYTHON:-python}" -m jaxllm.train "$@") &"'
trap "kill -TERM $!" USR1
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!'

set -m # a process group of its own, which Ctrl-C does not reach
mpirun "${options[@]}" bash -c "$rank" </dev/null &
set +m
trap 'kill -USR1 $!' TERM INT HUP
while kill -0 $! 2>/dev/null; do wait $!; done # a signal ends `wait`
wait $!
