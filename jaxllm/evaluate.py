"""Scores a model on benchmarks, on questions of your own, or by its perplexity on text."""

import argparse
import contextlib
import functools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from jaxllm import cli
from jaxllm.errors import UserError, without_secrets

log = logging.getLogger("jaxllm.evaluate")

_COLUMNS = "metric", "score", "stderr", "count"
# The flags that change a task's score, by its kind.
_SCORING = "layers", "quantize", "bos"
_WRITING = "layers", "quantize", "template", "max_new_tokens"


def _table(scores: dict[str, dict[str, Any]]) -> str:
    width = max(map(len, ["task", *scores]))
    lines = [f"{'task':{width}}  {'metric':11} {'score':>10} {'stderr':>9} {'count':>7}"]
    for name, figures in scores.items():
        main = "{metric:11} {score:10.4f} {stderr:9.4f} {count:7}".format_map(figures)
        others = (f"  {key} {x:.6g}" for key, x in figures.items() if key not in _COLUMNS)
        lines.append(f"{name:{width}}  {main}{''.join(others)}")
    return "\n".join(lines)


def _new_file(path: Path | None) -> IO[str]:
    path = path.expanduser() if path else Path(os.devnull)
    if path.is_file() and path.stat().st_size:
        raise UserError(f"{path} is in use. Remove it, or give --details another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w")


def _evaluate(flags: argparse.Namespace) -> None:
    from jaxllm.evaluation import suite
    from jaxllm.evaluation.catalogue import HUB, Wanted
    from jaxllm.evaluation.tasks import Scored
    from jaxllm.parallel import hosts
    from jaxllm.trained import Trained

    wanted = Wanted(*(getattr(flags, name) for name in Wanted._fields))
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if not (addresses := wanted.addresses()):
                raise UserError("--tasks is empty.")
            trained = Trained(flags)
            place = trained.prompter, trained.cache.local
            tasks = {name: wanted.load(name, x, *place) for name, x in addresses.items()}
            details = stack.enter_context(_new_file(flags.details if hosts.is_leader() else None))
        suite.require_same(tasks)
        site, model = trained.load()
        scores = {}
        for part in suite.Suite(site, tasks, flags.oracle).parts.values():
            for name, result in part(model, lambda: None).items():
                scores[name] = {"metric": tasks[name].metric} | result.figures
                log.info(f"{name}: {result.figures['score']:.4f}")
                for number, detail in enumerate(result.details):
                    details.write(json.dumps({"task": name, "number": number} | detail) + "\n")
    if hosts.is_leader():
        scores = {name: scores[name] for name in tasks}
        print(json.dumps(scores) if flags.json else _table(scores))
        if not trained.run:
            return
        for name, figures in scores.items():
            own = _SCORING if isinstance(tasks[name], Scored) else _WRITING
            chosen = {key: x for key in own if (x := getattr(flags, key))}
            task = name if name in HUB else without_secrets(addresses[name])
            line = {"model": trained.part, "task": task}
            trained.run.keep_scores(line | {"settings": chosen} | figures)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.evaluate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    count = functools.partial(add, type=cli.count, default=0, metavar="N")
    add("--tasks", required=True, help="comma-separated names and files: piqa,arc_easy,mine.jsonl")
    add("--data_dir", default="", metavar="DIR", help="holds <task>.jsonl; by default, the hub")
    count("--limit", help="only the first N questions, or windows of text, of each task")
    add("--bos", action="store_true", help="start each multiple-choice question with BOS")
    add("--run_code", action="store_true", help="allow humaneval, which runs the model's code")
    count("--max_new_tokens", help="by default 512, and 1024 for code")
    add("--oracle", action="store_true", help="add the mean layers that an answer's token needs")
    add("--details", type=Path, metavar="FILE", help="a new file, for each question's result")
    add("--json", action="store_true", help="print one JSON object")
    cli.add_model_flags(parser)
    with cli.command():
        flags = parser.parse_args(argv)
        cli.connect(flags)
        _evaluate(flags)


if __name__ == "__main__":
    main()
