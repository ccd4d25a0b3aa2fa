"""The examples of docs/extending.md, as they are written there."""

import re

import numpy as np
import pytest

from jaxllm import export, files, train
from jaxllm.data.transforms import TRANSFORMS
from jaxllm.errors import UserError
from jaxllm.model.architecture import FAMILIES
from jaxllm.objectives.known import OBJECTIVES
from tests.support import ROOT, ROWS, TRAINING, column, edit_json
from tests.test_model import assert_matches_transformers

MANUAL = (ROOT / "docs/extending.md").read_text()
CONFIG, OBJECTIVE, TRANSFORM, FAMILY = re.findall(r"```python\n(.*?)```", MANUAL, re.S)


@pytest.fixture
def flags(work):
    """Writes a config file, and forgets afterwards what it added."""
    work.recipe, tables = "sft", (TRANSFORMS, FAMILIES, OBJECTIVES, files.EXTENSIONS)
    earlier = [table.copy() for table in tables]

    def with_file(text, changes=None):
        (work.path / "mine.py").write_text(text)
        return [*work.flags(changes), f"--config={work.path}/mine.py"]

    yield with_file
    for table, contents in zip(tables, earlier, strict=True):
        table.clear()
        table.update(contents)


def test_a_file_extends_a_recipe_and_flags_still_win(work, flags):
    config = work.job_from(flags(CONFIG)).config
    assert (config.train.steps, config.train.batch_size) == (2, 6)
    assert config.optimizer.learning_rate == 1e-4
    own_data = CONFIG.replace("config.run_dir", "config.data.train")
    chosen = [flag for flag in flags(own_data) if "data.train" not in flag]
    assert work.job_from(chosen).config.data.eval == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG.replace("config.run_dir", "config.rundir"), r"mine\.py:6: .*rundir"),
        (CONFIG.replace("steps=2", "steps='2'"), r"mine\.py:7: TypeError"),
        (CONFIG.replace("return config", ""), "must return the config"),
        ("def get_config(:", r"mine\.py: SyntaxError.*line 1"),
        ("", "defines no get_config"),
        (OBJECTIVE.replace('"sft"', '"dpo"'), "has a section dpo already"),
        (OBJECTIVE.replace("gamma=2.0", "gama=2.0"), "Focal cannot take .*gama"),
    ],
    ids=range(7),
)
def test_a_mistake_in_the_file_is_named(work, flags, text, message):
    with pytest.raises(UserError, match=message):
        work.job_from(flags(text))


def test_an_objective_trains_on_a_mesh_and_belongs_to_its_run(work, flags):
    expected = TRAINING["sft"]["qwen3"]
    run = expected["settings"] | {"model.path": work.model("qwen3"), "mesh.tensor": 2}
    work.job_from(flags(OBJECTIVE, run | {"focal.gamma": 0}), devices=2).train()  # plain SFT
    np.testing.assert_allclose(column(work.updates(), "loss"), expected["loss"], rtol=1e-4)
    with pytest.raises(UserError, match=r"focal\.gamma: was 0\.0, is now 2\.0"):
        work.job_from(flags(OBJECTIVE, run), devices=2).train()

    before = files.source_digest("*")  # which stands for the code in a cached baseline's key
    flags(OBJECTIVE.replace("1 - jnp", "2 - jnp"))
    assert files.source_digest("*") != before


def test_a_transform_gives_what_a_prepared_file_would_and_never_meets_a_stale_cache(work, flags):
    for change in ("upper", "lower"):
        (part,) = work.job_from(flags(TRANSFORM.replace("upper", change))).data.parts
        short = [row for row in ROWS[:18] if len(row["answer"]) <= 120]
        rows = [row | {"answer": getattr(row["answer"], change)()} for row in short]
        assert (
            part.corpus.summary["digest"] == work.job({"data.train": work.data(rows)}).data.digest
        )
    assert 0 < part.corpus.summary["notes"]["dropped: data.transform"] == 18 - len(short)
    with pytest.raises(UserError, match=r"train\.jsonl:1: the transform short_answers fails: Key"):
        work.job_from(flags(TRANSFORM.replace('["answer"]', '["reply"]'))).data  # noqa: B018
    with pytest.raises(UserError, match=r"no api\.add_transform has added"):
        work.job({"data.transform": "os.system"}).data  # noqa: B018


def test_a_family_gives_transformers_logits_and_serves_the_other_commands(work, flags):
    folder = work.model("mistral")  # a Ministral all of whose layers slide is the same model
    edit_json(folder / "config.json", model_type="ministral")
    with pytest.raises(SystemExit, match="'ministral' is not supported"):
        train.main(work.flags({"model.path": folder}))
    flags(FAMILY)
    export.main([str(folder), f"--out={work.path}/out", f"--plugin={work.path}/mine.py"])
    assert_matches_transformers(work.path / "out", "mistral")
