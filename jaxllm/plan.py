"""Says whether a recipe fits on some hardware, and how it would run. It reads config.json alone."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxllm import cli


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _most_checkpoints(config: ConfigDict) -> int:
    """On the disk at once, with one for the export. 0 if that depends on the data."""
    every, keep, steps = config.checkpoint.every, config.checkpoint.keep, config.train.steps
    count = keep or (-(-steps // every) if every else 1)
    return count and count + 1 + bool(config.checkpoint.best)  # or for the one being written


def _disk(plan: dict[str, Any]) -> Iterator[str]:
    need, free = plan["disk_bytes"], plan["free_disk_bytes"]
    if need and free is not None:
        advice = ". TOO LITTLE: lower checkpoint.keep, or move run_dir" * (need > free)
        yield f"Disk: at most {_gib(need)} in run_dir, which has {_gib(free)} free here{advice}"


def _report(plan: dict[str, Any]) -> str:
    def rows(parts: dict[str, float], show: Any) -> list[str]:
        return [f"  {name:14}{show(value):>12}" for name, value in parts.items() if value]

    mesh = " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items() if size > 1)
    lines = [
        f"{plan['devices']}: {'fits' if plan['fits'] else 'DOES NOT FIT'}, with every sequence at "
        "data.max_length",
        f"Mesh: {mesh or 'one device'}",
        f"Updates: {plan['steps'] or 'as the data gives (see jaxllm.preview)'}",
        f"An update: {plan['batch_size']:,} examples, in {plan['micro_batches']} micro-batches "
        f"with rows of {plan['row_tokens']:,} tokens, recomputing {plan['recompute']}",
        f"Memory on each device: {_gib(plan['peak_bytes'])}, of {_gib(plan['usable_bytes'])}",
        *rows(plan["memory"], _gib),
        *[f"Host memory for each device: {_gib(plan['host_bytes'])}"] * bool(plan["host_bytes"]),
        f"A checkpoint: {_gib(plan['checkpoint_bytes'])}",
        *_disk(plan),
        f"Estimated time for an update: {plan['step_seconds']:.3g} s",
        *rows(plan["seconds"], "{:.3f} s".format),
    ]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.plan", description=__doc__)
    parser.add_argument("--devices", required=True, help="such as 8xH100, 1xA100-40GB or 16xv6e")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    with cli.command():
        config, flags = cli.parse(parser, argv)
        from jaxllm.inputs import Inputs
        from jaxllm.parallel import hardware
        from jaxllm.storage import Folder
        from jaxllm.training import memory, sizing, timing

        count, kind = hardware.parse(flags.devices)
        inputs = Inputs(config)
        request = inputs.request(kind, count, inputs.most_work)
        layout = sizing.lay_out(request)
        parts, seconds = memory.parts(request, layout), timing.seconds(request, layout)
        fits = sizing.fits(request, layout)
        saved = round(3 * memory.learned_bytes(request.models.trained, {}))
        plan: dict[str, Any] = {
            "devices": f"{count} x {kind.name}",
            "fits": fits,
            "peak_bytes": round(sum(parts.values())),
            "usable_bytes": round(sizing.USABLE * kind.memory),
            "memory": {name: round(size) for name, size in parts.items()},
            "host_bytes": round(memory.offloaded(request, layout)),
            "checkpoint_bytes": saved,
            "disk_bytes": _most_checkpoints(config) * saved,
            "free_disk_bytes": Folder(config.run_dir).free_bytes,
            "batch_size": config.train.batch_size,
            "steps": config.train.steps,
            **layout._asdict(),
            "micro_batches": timing.micro_batches(request, layout),
            "step_seconds": sum(seconds.values()),
            "seconds": seconds,
            "advice": [] if fits else sizing.advice(request),
        }
        print(json.dumps(plan) if flags.json else _report(plan))
        if not (fits or flags.json):
            print(sizing.advised(plan["advice"]))


if __name__ == "__main__":
    main()
