"""Several hosts as one job: finding each other, agreeing, and stopping together."""

import contextlib
import ipaddress
import itertools
import json
import logging
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# The public entry probes every kind of cluster, cloud metadata included, and has no messages.
from jax._src import clusters, distributed
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.errors import UserError

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 40  # after this long without a host, JAX ends the others
_PATIENCE_SECONDS = 7 * 86_400  # for a host that is alive: it may be preparing data
_turns = itertools.count()


class Place(NamedTuple):
    """This process's place in the job."""

    coordinator: str
    processes: int
    process: int
    local: tuple[int, int] | None = None  # its number on its machine, and how many are there


def _slurm_neighbours(env: Mapping[str, str]) -> int:
    """Reads a list of tasks for each node, such as 8(x3),4."""
    runs = (
        item.rstrip(")").partition("(x") for item in env["SLURM_STEP_TASKS_PER_NODE"].split(",")
    )
    counts = [int(tasks) for tasks, _, times in runs for _ in range(int(times or 1))]
    return counts[int(env["SLURM_NODEID"])]


def _coordinator(kind: Any, timeout: int) -> str:
    try:
        address = kind.get_coordinator_address(timeout, os.environ.get("JAX_COORDINATOR_PORT"))
    except RuntimeError as error:  # under Open MPI 5, JAX needs mpi4py
        raise UserError(
            "The coordinator is unknown. Set JAX_COORDINATOR_ADDRESS=HOST:PORT, as launch/mpi.sh "
            f"does. ({error})"
        ) from None
    if kind is not clusters.SlurmCluster:
        return address
    # JAX would cut gpu[01-04]-ib off at the bracket.
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    return f"{first}:{address.rpartition(':')[2]}"


def _detect(timeout: int) -> Place | None:
    """Asks the one scheduler that the environment names. MPI comes first: it may run in Slurm."""
    env, local = os.environ, None
    if "OMPI_COMM_WORLD_SIZE" in env:
        kind: Any = clusters.OmpiCluster
        count, number, *local = (
            int(env[f"OMPI_COMM_WORLD_{name}"])
            for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")
        )
    else:
        kinds = [clusters.SlurmCluster, clusters.GkeTpuCluster, clusters.GceTpuCluster]
        kinds += [clusters.K8sCluster] * ("JOB_COMPLETION_INDEX" in env)
        # A shell that `salloc` or `srun --pty` opened belongs to no step of several tasks.
        kinds = kinds[env.get("SLURM_STEP_NUM_TASKS", "1") == "1" :]
        if (kind := next((kind for kind in kinds if kind.is_env_present()), None)) is None:
            return None
        count, number = kind.get_process_count(), kind.get_process_id()
        if kind is clusters.SlurmCluster:
            count = int(env["SLURM_STEP_NUM_TASKS"])
            local = [int(env["SLURM_LOCALID"]), _slurm_neighbours(env)]
    if count == 1:
        return None
    address = env.get("JAX_COORDINATOR_ADDRESS") or _coordinator(kind, timeout)
    if local and local[1] == count:  # one machine, so nothing need listen beyond it
        address = f"127.0.0.1:{address.rpartition(':')[2]}"
    return Place(address, count, number, local and (local[0], local[1]))  # type: ignore[arg-type]


def _own_gpus(number: int, neighbours: int) -> list[int] | None:
    """A machine's processes share out the GPUs that they see, unless each was given its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else len(list(Path("/dev").glob("nvidia[0-9]*")))
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or "SLURM_GPUS_PER_TASK" in os.environ:
        return None
    share = count // neighbours
    return list(range(number * share, (number + 1) * share)) or None


def _listening_address(name: str, port: int) -> str | None:
    """The one address of this machine that the hosts call. None, for all, if `name` gives none.

    Debian gives a machine's own name a loopback address, which other machines do not mean by it.
    """
    try:
        found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except socket.gaierror:  # a pod's name may not be known yet
        return None
    for family, *_, address in sorted(found, key=lambda entry: entry[0]):
        number = str(address[0])
        if ipaddress.ip_address(number).is_loopback and name not in (number, "localhost"):
            continue
        with contextlib.suppress(OSError):  # behind address translation, it is not ours
            socket.create_server((number, 0), family=family).close()
            return f"[{number}]:{port}" if family == socket.AF_INET6 else f"{number}:{port}"
    return None


def _claim(name: str, port: int) -> str | None:
    """Where the coordinator is to listen. If the port were taken, JAX would abort the process."""
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or _listening_address(name, port)
    if not address:
        log.warning(
            "The coordinator's name gives no network address of this machine, so it listens on "
            "all. JAX_COORDINATOR_BIND_ADDRESS=IP:PORT names one."
        )
    number = (address or "127.0.0.1:").rpartition(":")[0].strip("[]")
    try:
        family = socket.AF_INET6 if ":" in number else socket.AF_INET
        socket.create_server((number, port), family=family).close()
    except OSError as error:
        raise UserError(f"The coordinator cannot use port {port}: {error}.") from None
    return address


def _reach(name: str, port: int, timeout: int) -> None:
    """JAX would abort the process."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((name, port), min(timeout, 10)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise UserError(
                    f"The coordinator {name}:{port} did not answer in {timeout} s ({error}). "
                    "It must be the address of process 0, which must be running."
                ) from None
            time.sleep(0.2)


def connect(coordinator: str | None, processes: int | None, process: int | None, wait: int) -> None:
    """Joins the job that the flags or the scheduler describe, if any, before other JAX code."""
    flags = coordinator, processes, process
    if flags == (None,) * 3:
        place = _detect(wait)
    elif coordinator is None or processes is None or process is None:
        raise UserError("--coordinator, --num_processes and --process_id go together.")
    else:
        place = Place(coordinator, processes, process)
    if place is None:
        return
    name, _, port = place.coordinator.rpartition(":")
    if not (name and port.isdigit() and 0 < int(port) < 2**16):
        raise UserError(f"The coordinator is {place.coordinator!r}; write HOST:PORT.")
    if not 0 <= place.process < place.processes:
        raise UserError(f"--process_id must be from 0 to {place.processes - 1}.")
    meet = name.strip("[]"), int(port)
    listening = None if place.process else _claim(*meet)
    if place.process:
        _reach(*meet, wait)
    jax.config.update("jax_enable_preemption_service", False)  # `stop_requests` takes SIGTERM
    jax.distributed.initialize(
        *place[:3],
        local_device_ids=place.local and _own_gpus(*place.local),
        cluster_detection_method="deactivate",
        coordinator_bind_address=listening,
        initialization_timeout=wait,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    jax.devices()  # the hosts exchange them now, while none is busy
    if not is_leader():
        logging.getLogger("jaxllm").setLevel(logging.ERROR)


def is_leader() -> bool:
    """The one host that logs, and writes the run's small files."""
    return jax.process_index() == 0


def is_loss_of_host(error: Exception) -> bool:
    """JAX has no type for it."""
    theirs = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and jax.process_count() > 1
    return theirs and any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE"))


def exchange[T](value: T, seconds: int = _PATIENCE_SECONDS) -> list[T]:
    """Every host's value, which must be JSON. All hosts call this, in the same order."""
    if jax.process_count() == 1:
        return [value]
    client: Any = distributed.global_state.client
    key = f"jaxllm/{next(_turns)}"
    client.key_value_set(f"{key}/{jax.process_index():06}", json.dumps(value))
    client.wait_at_barrier(key, 1000 * seconds)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(key))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All hosts leave the block at once. A user's mistake on any of them is raised on all."""
    problem = None
    try:
        yield
    except (UserError, OSError) as error:
        if jax.process_count() == 1:
            raise
        problem = str(error)
    problems = exchange(problem)
    for host, found in enumerate(problems):
        if found is not None:
            raise UserError(
                found if problems.count(found) == len(problems) else f"Host {host}: {found}"
            )


def from_leader[T](work: Callable[[], T]) -> T:
    """The leader alone does the work, and all hosts get its result or its error."""
    with together():
        result = work() if is_leader() else None
    return exchange(result)[0]  # type: ignore[return-value]


def require_same(facts: Mapping[str, Any]) -> None:
    first, *others = exchange({key: repr(value) for key, value in facts.items()})
    for host, other in enumerate(others, 1):
        if differences := [
            f"  {key}: {first.get(key)} on host 0, but {other.get(key)} on host {host}"
            for key in first | other
            if first.get(key) != other.get(key)
        ]:
            raise UserError("\n".join(["The hosts disagree:", *differences]))


@contextlib.contextmanager
def stop_requests(mesh: Mesh) -> Iterator[Callable[[], bool]]:
    """Yields a function, for all hosts to call together, that says if any has had SIGTERM."""
    signalled = threading.Event()
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def requested() -> bool:
        own = np.array([signalled.is_set()], np.int32)
        if jax.process_count() == 1:
            return bool(own[0])
        return bool(jax.make_array_from_callback((mesh.size,), sharding, lambda _: own).max())

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, lambda *_: signalled.set())
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield requested
