"""The package's shape, and the manual's hold on it."""

import re
import runpy

from jaxllm.model.decoder import RECOMPUTE
from jaxllm.model.export import DTYPES
from jaxllm.objectives.divergences import DIVERGENCES
from jaxllm.objectives.layerskip import CURVES
from jaxllm.setting_table import SETTINGS
from jaxllm.training.optimizer import SCHEDULES
from tests.support import ROOT


def test_imports_point_down_the_table_in_the_manual():
    table = (ROOT / "docs/architecture.md").read_text().split("\n\n")[1]
    rows = [re.findall(r"`(\w+)", line.split("|")[1]) for line in table.splitlines()[2:]]
    level = {name: number for number, names in enumerate(rows) for name in names}
    for path in (ROOT / "jaxllm").rglob("[a-z]*.py"):
        own = path.relative_to(ROOT / "jaxllm").parts[0].removesuffix(".py")
        found = re.findall(r"from jaxllm(?:\.(\w+)| import (.+))", path.read_text())
        for name in (name for pair in found for name in re.findall(r"\w+", " ".join(pair))):
            assert level[name] >= level[own], f"{path} imports {name}"


def test_the_settings_page_is_made_from_the_code():
    made = runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == made, "Run `make docs`."


def test_each_choice_of_a_setting_has_its_code():
    for key, names in {
        "optimizer.schedule": SCHEDULES,
        "model.recompute": ["auto", *RECOMPUTE],
        "distill.divergence": DIVERGENCES,
        "layerskip.curve": CURVES,
        "export.dtype": DTYPES,
    }.items():
        assert SETTINGS[key].range.words == f"one of {', '.join(names)}"


def test_the_manual_names_no_setting_and_no_page_that_is_gone():
    sections = "|".join({key.partition(".")[0] for key in SETTINGS if "." in key})
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text()
        keys = re.findall(rf"(?:`|--config\.)((?:{sections})\.(?!py\b|pt\b|safetensors)\w+)", text)
        assert set(keys) - set(SETTINGS) == set(), page
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page, link)
