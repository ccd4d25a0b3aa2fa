"""Says whether a recipe fits on some hardware, and how it would run. It reads config.json alone."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from jaxllm import cli


def _report(plan: dict[str, Any]) -> str:
    def gib(size: float) -> str:
        return f"{size / 2**30:.1f} GiB"

    def rows(parts: dict[str, float], show: Any) -> list[str]:
        return [f"  {name:14}{show(value):>12}" for name, value in parts.items() if value]

    mesh = " x ".join(f"{axis} {size}" for axis, size in plan["mesh"].items() if size > 1)
    lines = [
        f"{plan['devices']}: {'fits' if plan['fits'] else 'DOES NOT FIT'}, with every sequence at "
        "data.max_length",
        f"Mesh: {mesh or 'one device'}",
        f"An update: {plan['micro_batches']} micro-batches, in rows of {plan['row_tokens']:,} "
        f"tokens, recomputing {plan['recompute']}",
        f"Memory on each device: {gib(plan['peak_bytes'])}, of {gib(plan['usable_bytes'])}",
        *rows(plan["memory"], gib),
        *[f"Host memory for each device: {gib(plan['host_bytes'])}"] * bool(plan["host_bytes"]),
        f"A checkpoint: {gib(plan['checkpoint_bytes'])}",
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
        from jaxllm.training import memory, sizing, timing

        count, kind = hardware.parse(flags.devices)
        inputs = Inputs(config)
        request = inputs.request(kind, count, inputs.most_work)
        layout = sizing.lay_out(request)
        parts, seconds = memory.parts(request, layout), timing.seconds(request, layout)
        fits = sizing.fits(request, layout)
        plan: dict[str, Any] = {
            "devices": f"{count} x {kind.name}",
            "fits": fits,
            "peak_bytes": round(sum(parts.values())),
            "usable_bytes": round(sizing.USABLE * kind.memory),
            "memory": {name: round(size) for name, size in parts.items()},
            "host_bytes": round(memory.offloaded(request, layout)),
            "checkpoint_bytes": round(3 * memory.learned_bytes(request.models.trained, {})),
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
