"""The loader alone, for eight replicas with about 16,000 tokens each in an update. No device.

python -m benchmarks.loader --config=sft FILE...
"""

import argparse
import statistics
import time

from jaxllm import cli
from jaxllm.batch import Seats
from jaxllm.data.loader import prefetch
from jaxllm.data.packing import choose_shapes
from jaxllm.inputs import Inputs
from jaxllm.parallel.runtime import PLATFORMS

TOKENS, UPDATES, STEPS = 16_000, 100, 1000


def measure(inputs: Inputs, replicas: int) -> tuple[float, float]:
    """Packed tokens a second, and their share of the computed ones."""
    gpu, (some,) = PLATFORMS["gpu"], inputs.data.training_order(512, 0, True)[:1]
    each = statistics.mean(example.tokens for example in some)
    inputs.config.train.batch_size = round(replicas * TOKENS / each) + 1
    shapes = choose_shapes(
        inputs.sample(STEPS),
        inputs.data.largest,
        steps=STEPS,
        replicas=replicas,
        row_tokens=gpu.row_tokens,
        multiple=gpu.row_multiple,
        head_chunk=gpu.head_chunk,
    )
    seats, real, computed = Seats(replicas, 1, range(replicas)), 0, 0
    began = time.perf_counter()
    for update in prefetch(inputs.order, shapes, seats, span=slice(UPDATES)):
        real += sum((batch.rows.owners >= 0).sum() for batch in update.micro_batches)
        computed += update.capacity
    return real / (time.perf_counter() - began), real / computed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    with cli.command():
        config, flags = cli.parse(parser, None)
        for config.data.train in flags.files:
            (_, alone), (rate, share) = (measure(Inputs(config), count) for count in (1, 8))
            print(
                f"{config.data.train}: {rate:,.0f} tokens/s; real {alone:.1%} (1), {share:.1%} (8)"
            )


if __name__ == "__main__":
    main()
