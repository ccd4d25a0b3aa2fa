"""Trains a recipe, or resumes it, and exports the model."""

import argparse
from collections.abc import Sequence

from jaxllm import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.train", description=__doc__)
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="rehearse every stage in two updates, and keep nothing",
    )
    cli.add_host_flags(parser)
    with cli.command():
        config, flags = cli.parse(parser, argv)
        with cli.importing():
            from jaxllm.dry_run import dry_run
            from jaxllm.identity import check_hosts_agree
            from jaxllm.job import Job
            from jaxllm.parallel import hosts

        cli.connect(flags)
        check_hosts_agree(config)
        if flags.dry_run:
            result = dry_run(config)
        else:
            with hosts.together():
                job = Job(config)
            result = job.train()
        if hosts.is_leader():
            print(result)


if __name__ == "__main__":
    main()
