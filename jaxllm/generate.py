"""Answers prompts, through the model's chat template."""

import argparse
import functools
import json
import logging
import math
import time
from collections.abc import Sequence

from jaxllm import cli
from jaxllm.errors import UserError

log = logging.getLogger("jaxllm.generate")


def _check(flags: argparse.Namespace) -> None:
    if not (flags.prompt or flags.prompts):
        raise UserError("Give a --prompt, or a file of --prompts.")
    if flags.temperature is None:
        flags.temperature = float(bool(flags.top_k or flags.top_p != 1))
    for name, holds, range_ in (
        ("temperature", 0 <= flags.temperature < math.inf, "0 or more"),
        ("top_p", 0 < flags.top_p <= 1, "above 0, and at most 1"),
        ("max_new_tokens", flags.max_new_tokens, "above 0"),
        ("draft_tokens", flags.draft_tokens, "above 0"),
        ("stop", all(flags.stop), "some text"),
    ):
        if not holds:
            raise UserError(f"--{name} is {getattr(flags, name)}; it must be {range_}.")


def _generate(flags: argparse.Namespace) -> None:
    from jaxllm.data import sources
    from jaxllm.data.inspection import printable
    from jaxllm.evaluation.decoding import Draft
    from jaxllm.evaluation.generation import Generator
    from jaxllm.evaluation.sampling import Sampling
    from jaxllm.evaluation.suite import mean_oracle_layers
    from jaxllm.files import digest_of
    from jaxllm.parallel import hosts
    from jaxllm.trained import Trained

    with hosts.together():
        trained = Trained(flags)
        if flags.draft_layers >= trained.layers:
            raise UserError(f"--draft_layers must be below the model's {trained.layers} layers.")
        files = flags.prompts and sources.find(flags.prompts, "--prompts", trained.cache.local)
        prompter = trained.prompter
        prompts = prompter.read(files, flags.limit, flags.prompt, flags.system)
        how = prompter.decoding(flags.max_new_tokens, flags.stop)._replace(
            sampling=Sampling(flags.temperature, flags.top_k, flags.top_p),
            seed=flags.seed,
            draft=Draft(flags.draft_layers, flags.draft_tokens) if flags.draft_layers else Draft(),
            batch_size=flags.batch_size,
        )
    hosts.require_same({"the prompts": digest_of([ids.tolist() for ids in prompts])})
    site, model = trained.load()

    began, answers = time.perf_counter(), []
    for answer in Generator(site, model.arch, prompts, how)(model):
        answers.append(answer)
        prompt, text = prompter.spelled(answer.prompt), prompter.text(answer, how)
        line = {"prompt": prompt, "answer": text, "ids": answer.ids, "stopped": answer.stopped}
        line |= {"drafted": answer.drafted, "accepted": answer.accepted} if how.draft.tokens else {}
        heading = f"==> {answer.number + 1} <==\n" * (len(prompts) > 1)
        if hosts.is_leader():
            print(json.dumps(line) if flags.json else heading + printable(text), flush=True)

    tokens, seconds = sum(len(x.ids) for x in answers), time.perf_counter() - began
    log.info(f"{tokens:,} tokens in {seconds:.1f} s, compilation included")
    if cut := sum(not x.stopped for x in answers):
        log.info(f"{cut:,} of {len(answers):,} answers were cut off by --max_new_tokens.")
    if drafted := sum(x.drafted for x in answers):
        accepted = sum(x.accepted for x in answers)
        log.info(f"Acceptance rate: {accepted / drafted:.1%} of {drafted:,} drafted tokens")
    if flags.oracle:
        needed = mean_oracle_layers(site, model, answers)
        log.info(f"Oracle exit: after {needed:.2f} of {site.layers} layers, on average")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.generate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    count = functools.partial(add, type=cli.count, default=0, metavar="N")
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add("--prompts", default="", metavar="FILE", help="records as for training, or lines in .txt")
    count("--limit", help="only the first N prompts")
    add("--system", default="", metavar="TEXT", help="for prompts that have no system turn")
    count("--max_new_tokens", default=256, help="by default 256")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends an answer")
    add(
        "--temperature", type=float, help="by default 0, which is greedy; 1 with --top_k or --top_p"
    )
    count("--top_k")
    add("--top_p", type=float, default=1.0)
    count("--seed")
    count("--batch_size", help="prompts in flight; by default from memory")
    count("--draft_layers", help="self-speculation: the first N layers guess")
    count("--draft_tokens", default=3, help="how far ahead they guess; by default 3")
    add("--oracle", action="store_true", help="report the mean layers that a token needs")
    add("--json", action="store_true", help="print a JSON line for each prompt")
    cli.add_model_flags(parser)
    with cli.command():
        flags = parser.parse_args(argv)
        _check(flags)
        cli.connect(flags)
        _generate(flags)


if __name__ == "__main__":
    main()
