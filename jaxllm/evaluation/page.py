"""What the report shows of some runs. `page.html` lays it out, and escapes all of it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from jaxllm.errors import without_secrets
from jaxllm.evaluation.charts import Curve, chart, colour

type Line = dict[str, Any]
type Table = dict[str, list[str]]  # a cell for each run, by the row's heading

SIGNATURE = "<!doctype html><!-- jaxllm report -->"
_SPEED = ("tokens_per_second", "mfu", "step_seconds", "data_seconds", "padding", "memory_bytes")
_UNCHARTED = re.compile(
    r"step|best_(basis|step)|skipped|tokens|targets|computed_tokens|prepass_seconds|eval_(seconds|failures)"
    r"|(eval_)?loss_exit_\d+|eval_.*_(stderr|accuracy_sum|accuracy_char|cut_off)"
)
_MOST_ANSWERS = 12  # to one prompt from one run, spread over its evaluations


class Run(NamedTuple):
    name: str
    record: dict[str, Any]
    settings: dict[str, Any]
    best: int
    metrics: list[Line]
    samples: list[Line]
    scores: list[Line]

    def having(self, key: str) -> list[Line]:
        return [line for line in self.metrics if key in line]

    def values(self, key: str) -> np.ndarray:
        return np.array([line[key] for line in self.having(key)], float)


def _keys(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _figure(value: float | None, error: float | None = None) -> str:
    return "not finite" if value is None else f"{value:.4f}" + (f" ± {error:.4f}" if error else "")


def _curves(runs: Sequence[Run], key: str) -> list[Curve]:
    curves = []
    for number, run in enumerate(runs):
        if lines := run.having(key):
            errors = np.array([line.get(f"{key}_stderr") for line in lines], float)
            steps, error = np.array([x["step"] for x in lines]), np.nan_to_num(errors)
            curves.append(
                Curve(colour(number), steps, run.values(key), error if error.any() else None)
            )
    return curves


def _exit_curves(runs: Sequence[Run]) -> list[Curve]:
    curves = []
    for number, run in enumerate(runs):
        lines = run.having("eval_loss_exit_0")
        for line, style in zip(lines[-1:] + lines[:-1][:1], ("-", ":"), strict=False):
            losses = np.array([x for key, x in line.items() if "_loss_exit_" in key], float)
            curves.append(Curve(colour(number), np.arange(len(losses)) + 1, losses, style=style))
    return curves


def _summary(run: Run) -> dict[str, str]:
    updates, seconds = run.having("loss"), run.values("step_seconds").sum()
    cells = {
        "Objective": run.record["identity"]["objective"],
        "Updates": f"{len(updates):,} of {run.record['steps']:,}",
    }
    if updates:
        cells["Last training loss"] = _figure(updates[-1]["loss"])
        cells["Tokens"] = f"{run.values('tokens').sum():,.0f}"
        cells["Tokens a second"] = f"{run.values('tokens').sum() / seconds:,.0f}"
        cells["Median MFU"] = f"{np.median(run.values('mfu')):.0%}"
    for title, key in (
        ("in updates", "step"),
        ("evaluating", "eval"),
        ("in the frozen pass", "prepass"),
    ):
        if total := run.values(f"{key}_seconds").sum():
            cells[f"Minutes {title}"] = f"{total / 60:,.1f}"
    for title, key in (("Skipped updates", "skipped"), ("Failed evaluations", "eval_failures")):
        if total := run.values(key).sum():
            cells[title] = f"{total:.0f}"
    if run.best:
        cells["Best checkpoint"] = f"{run.best:,}"
    return cells


def _scores(run: Run) -> dict[str, str]:
    """At the first evaluation, the best checkpoint's and the last."""
    cells = {}
    for key in _keys(run.metrics):
        if key.startswith("eval_") and not _UNCHARTED.fullmatch(key):
            lines = run.having(key)
            shown = [
                x for x in lines if x["step"] in (lines[0]["step"], run.best, lines[-1]["step"])
            ]
            cells[key] = "\n".join(
                f"{_figure(x[key], x.get(f'{key}_stderr'))} at {x['step']:,}" for x in shown
            )
    return cells


def _later_scores(run: Run) -> dict[str, str]:
    """Of one model with one choice of settings, the newest counts."""
    cells: dict[str, dict[str, str]] = {}
    for line in run.scores:
        chosen = "".join(f", {key}={value}" for key, value in line["settings"].items())
        task = without_secrets(line["task"])
        row = cells.setdefault(f"{task} ({line['metric']} on {line['count']:,}{chosen})", {})
        row[line["model"]] = f"{_figure(line['score'], line['stderr'])} for {line['model']}"
    return {name: "\n".join(row.values()) for name, row in cells.items()}


def _settings(run: Run) -> dict[str, str]:
    contents = {key: x[:12] for key, x in run.record["identity"].items() if key.startswith("the ")}
    versions = {f"{name} version": x for name, x in run.record["versions"].items()}
    return {
        key: without_secrets(x) if isinstance(x, str) and x else json.dumps(x)
        for key, x in (run.settings | contents | versions).items()
    }


def _table(runs: Sequence[Run], cells: Callable[[Run], dict[str, str]]) -> Table:
    columns = list(map(cells, runs))
    return {key: [column.get(key, "") for column in columns] for key in _keys(columns)}


def _answers(runs: Sequence[Run]) -> dict[str, list[list[Line]]]:
    """By prompt and run, the newest first."""
    answers: dict[str, list[list[Line]]] = {}
    for number, run in enumerate(runs):
        steps = sorted({line["step"] for line in run.samples})
        shown = {steps[round(n)] for n in np.linspace(0, len(steps) - 1, _MOST_ANSWERS) if steps}
        for line in sorted(run.samples, key=lambda line: -line["step"]):
            if line["step"] in (*shown, run.best):
                answers.setdefault(line["prompt"], [[] for _ in runs])[number].append(line)
    return answers


def render(runs: Sequence[Run]) -> str:
    every = _keys(line for run in runs for line in run.metrics)
    keys = sorted((x for x in every if not _UNCHARTED.fullmatch(x)), key=lambda x: x != "loss")
    charts = {key: chart(_curves(runs, key)) for key in keys}
    evaluated = {key: charts.pop(key) for key in keys if key.startswith("eval_")}
    speed = {key: charts.pop(key) for key in _SPEED if key in charts}
    if exits := _exit_curves(runs):
        evaluated["held-out loss at each exit (dotted: at first)"] = chart(exits, "layers")
    settings = _table(runs, _settings)
    differing = {key: cells for key, cells in settings.items() if len(set(cells)) > 1}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return SIGNATURE + template.render(
        runs=[(run.name, colour(number)) for number, run in enumerate(runs)],
        summary=_table(runs, _summary),
        scores=_table(runs, _scores),
        later_scores=_table(runs, _later_scores),
        evaluated=evaluated,
        training=charts,
        speed=speed,
        answers=_answers(runs),
        differing=differing,
        shared={key: cells[0] for key, cells in settings.items() if key not in differing},
    )
