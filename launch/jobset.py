#!/usr/bin/env python3
"""Prints a Kubernetes JobSet that trains a recipe, for `kubectl apply -f -`."""

import argparse
import json
import re
import sys
from typing import Any

SHARED = "/shared"
PORT = 8476


def pod(flags: argparse.Namespace, training: list[str]) -> dict[str, Any]:
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    container = {
        "name": "train",
        "image": flags.image,
        "command": ["python", "-m", "jaxllm.train"],
        "args": [
            f"--coordinator={flags.name}-train-0-0.{flags.name}:{PORT}",
            f"--num_processes={flags.nodes}",
            "--process_id=$(PROCESS_ID)",
            *(text.replace("$", "$$") for text in training),  # Kubernetes expands $(NAME) and $$
        ],
        "workingDir": SHARED,  # so that a relative run_dir is shared
        "env": [
            {"name": "PROCESS_ID", "valueFrom": {"fieldRef": {"fieldPath": index}}},
            {"name": "XDG_CACHE_HOME", "value": f"{SHARED}/cache"},
        ],
        "envFrom": [{"secretRef": {"name": name}} for name in flags.secret],
        "resources": {"limits": {"nvidia.com/gpu": str(flags.gpus)}},
        "volumeMounts": [
            {"name": "shared", "mountPath": SHARED},
            {"name": "shm", "mountPath": "/dev/shm"},  # NCCL needs more than the default 64 MB
        ],
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": flags.grace,
        "shareProcessNamespace": True,  # as process 1, a starting trainer would ignore SIGTERM
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "containers": [container],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": flags.claim}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }


def jobset(flags: argparse.Namespace, training: list[str]) -> dict[str, Any]:
    # Any pod's failure fails the Job, and restarts all. An eviction gives it a reason of its own,
    # which does not count towards the limit.
    evicted = {"type": "DisruptionTarget", "status": "True"}
    job = {
        "completionMode": "Indexed",
        "completions": flags.nodes,
        "parallelism": flags.nodes,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onPodConditions": [evicted]}]},
        "template": {"spec": pod(flags, training)},
    }
    uncounted = {
        "name": "evicted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": flags.name},
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": flags.restarts,
                "restartStrategy": "BlockingRecreate",  # the old pods hold run_dir until they end
                "rules": [uncounted],
            },
            "replicatedJobs": [{"name": "train", "replicas": 1, "template": {"spec": job}}],
        },
    }


def main(argv: list[str]) -> None:
    usage = "%(prog)s --image=IMAGE --claim=CLAIM [...] --config=RECIPE [--config.KEY=VALUE ...]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--image", required=True, help="built from launch/Dockerfile")
    add("--claim", required=True, help=f"a ReadWriteMany volume claim, mounted at {SHARED}")
    add("--name", default="jaxllm", help="of the JobSet (%(default)s)")
    add("--nodes", type=int, default=1, help="pods, of one process each (%(default)s)")
    add("--gpus", type=int, default=8, help="for each pod (%(default)s)")
    add("--grace", type=int, default=600, help="seconds for an update and a save (%(default)s)")
    add("--restarts", type=int, default=3, help="after failures, evictions aside (%(default)s)")
    add("--secret", action="append", default=[], help="its keys become environment variables")
    split = next((n for n, text in enumerate(argv) if re.match(r"--config($|[=.])", text)), None)
    flags = parser.parse_args(argv[:split])
    if split is None:
        parser.error("--config=RECIPE is required")
    if flags.nodes < 1 or min(flags.gpus, flags.grace, flags.restarts) < 0:
        parser.error("--nodes must be positive, and no number may be negative")
    # A pod's name adds its indices and a random suffix, and has at most 63 characters.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", flags.name):
        parser.error("--name is a letter, then up to 39 lower-case letters, digits or inner dashes")
    print(json.dumps(jobset(flags, argv[split:]), indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])
