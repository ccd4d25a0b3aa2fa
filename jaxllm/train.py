"""Trains a recipe, or resumes it, and exports the model."""

import argparse
from collections.abc import Sequence

from jaxllm import cli


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command():
        config, _ = cli.parse(argparse.ArgumentParser("jaxllm.train", description=__doc__), argv)
        from jaxllm.job import Job  # after the flags, so that a mistake in them is answered at once

        print(Job(config).train())


if __name__ == "__main__":
    main()
