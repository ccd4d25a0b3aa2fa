"""The jaxllm side of `compare.py`: times a run's first updates, and writes down their batches."""

import argparse
import json
import resource
import sys
import time
from pathlib import Path

from jaxllm import cli


def main() -> None:
    began = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    with cli.command():
        config, flags = cli.parse(parser, None)
        import jax

        from jaxllm.job import Job
        from jaxllm.parallel import runtime

        runtime.configure(Path(config.cache_dir).expanduser())  # before the device is touched
        job, device, reported = Job(config, jax.devices()[:1]), jax.devices()[0], {}
        job.open_weights()
        # Shapes are chosen for the whole run, but a frozen model sees only the timed updates.
        loop, state = job.start(None, flags.updates, reported.update)
        prepass = reported.get("prepass_seconds", 0)
        start_up = time.perf_counter() - began - prepass
        lines = [line for _, line in loop.updates(state, 0, flags.updates)]

    def tokens(number: int) -> dict[str, list[int]]:
        ids, is_target = job.corpus.sequence(number)
        return {"input_ids": ids.tolist(), "completion_mask": is_target.astype(int).tolist()}

    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {
        "device": device.device_kind,
        "plan": str(loop.plan),
        "start_up": start_up,
        "prepass": prepass,
        "seconds": [line["step_seconds"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "lines": lines,
        "peak_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use", host_bytes),
        "config": config.to_dict(),
        "batches": [
            [[tokens(number) for number in example.sequences] for example in loop.order[step]]
            for step in range(len(lines))
        ],
    }
    print(f"{prepass=:.2f}", [round(x, 3) for x in result["seconds"]], file=sys.stderr)
    flags.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
