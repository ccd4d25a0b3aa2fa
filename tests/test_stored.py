"""Run folders that earlier releases wrote. Each holds two of an unbroken run's four updates."""

import json
import shutil

import numpy as np
import pytest

from jaxllm import export
from tests.support import ROOT, column, logits

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_a_stored_run_exports_and_resumes(work, name):
    work.recipe = "sft"
    shutil.copytree(STORED / name, work.run_dir)
    run = {"optimizer.learning_rate": 3e-3, "data.shuffle": True}
    unbroken = list(map(json.loads, (STORED / f"{name}.unbroken.jsonl").read_text().splitlines()))
    export.main([str(work.run_dir)])
    resumed = work.train(run | {"train.steps": 4})
    np.testing.assert_allclose(column(resumed, "loss"), column(unbroken, "loss"), rtol=1e-5)

    work.train(run | {"train.steps": 2, "run_dir": work.path / "today"})
    old, new = (logits(f, range(9)) for f in (work.run_dir / "exports/2", work.path / "today"))
    np.testing.assert_allclose(old, new, atol=1e-3)
