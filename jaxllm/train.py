"""Trains a recipe, or resumes it, and exports the model."""

import argparse
from collections.abc import Sequence

from jaxllm import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.train", description=__doc__)
    add = parser.add_argument_group("several hosts, without a scheduler").add_argument
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    add("--num_processes", type=int, metavar="N")
    add("--process_id", type=int, metavar="I")
    add("--wait", type=int, default=300, metavar="SECONDS", help="for all hosts to turn up")
    with cli.command():
        config, flags = cli.parse(parser, argv)
        # After the flags, so that a mistake in them is answered at once.
        from jaxllm.parallel import hosts, runtime

        runtime.reserve_memory()
        hosts.connect(flags.coordinator, flags.num_processes, flags.process_id, flags.wait)
        from jaxllm.identity import check_hosts_agree
        from jaxllm.job import Job

        check_hosts_agree(config)
        with hosts.together():
            job = Job(config)
        export = job.train()
        if hosts.is_leader():
            print(export)


if __name__ == "__main__":
    main()
