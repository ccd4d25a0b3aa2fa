"""The jaxllm side of `compare.py`: times a run's first updates, and writes down their batches."""

import argparse
import json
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

        from jaxllm.batch import TokenSequence
        from jaxllm.files import new_folder
        from jaxllm.job import Job
        from jaxllm.model import export
        from jaxllm.parallel import runtime
        from jaxllm.training.metrics import peak_flops

        runtime.reserve_memory()  # before the device is touched
        job, device, reported = Job(config, jax.devices()[:1]), jax.devices()[0], {}
        job.open_weights()
        # Shapes are chosen for the whole run, but a frozen model sees only the timed updates.
        loop, state = job.start(0, flags.updates, reported.update)
        prepass = reported.get("prepass_seconds", 0)
        start_up = time.perf_counter() - began - prepass
        lines = [line for _, line in loop.updates(state, 0, flags.updates)]

    if job.model.arch.lora:  # the peer starts from the same adapters
        with new_folder(flags.out.with_suffix(".files")) as files:
            export.describe(files, job.model, None, ())
            adapters = {name: x for name, x in job.model.tensors.items() if ".lora_" in name}
            export.export(
                flags.out.with_suffix(".adapter"), files, adapters, export.DTYPES["float32"]
            )

    def tokens(sequence: TokenSequence) -> dict[str, list[int]]:
        mask = sequence.is_target.astype(int)
        return {"input_ids": sequence.ids.tolist(), "completion_mask": mask.tolist()}

    result = {
        "device": device.device_kind,
        "plan": str(loop.programs.plan),
        "start_up": start_up,
        "prepass": prepass,
        "seconds": [line["step_seconds"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "lines": lines,
        "peak_flops": peak_flops(job.hardware, loop.programs.how.dtype),
        "head_flops": job.model.arch.flops(0, 0, 1, training=True),
        "peak_bytes": lines[-1]["memory_bytes"],
        "config": config.to_dict(),
        "batches": [
            [list(map(tokens, example.read())) for example in loop.order[step]]
            for step in range(len(lines))
        ],
    }
    print(f"{prepass=:.2f}", [round(x, 3) for x in result["seconds"]], file=sys.stderr)
    flags.out.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
