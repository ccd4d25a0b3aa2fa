import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import jax
import pytest

from jaxllm.data.encoder import Rules
from jaxllm.data.formats import Patterns
from jaxllm.data.prepare import Preparer
from jaxllm.model import hub
from jaxllm.storage import Folder
from tests.support import REFERENCE, Workspace


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Tests that compile the same program, in any process, do it once."""
    root = tmp_path_factory.getbasetemp()
    folder = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "xla")
    for name, value in (
        ("compilation_cache_dir", folder),
        ("persistent_cache_min_compile_time_secs", 0),
    ):
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def tokenizer():
    return hub.load_tokenizer(REFERENCE / "tokenizer")


@pytest.fixture
def corpus(work, tokenizer):
    """Prepares a list of records, or the data at an address."""

    def build(source, mask="", setting="data.train", vocabulary=600, **rules):
        address = work.data(source) if isinstance(source, list) else source
        patterns = Patterns(*(rules.pop(name, "") for name in Patterns._fields))
        chosen = Rules(**{"max_length": 2048, "patterns": patterns} | rules)
        preparer = Preparer(lambda: tokenizer, vocabulary, Folder(str(work.path / "cache")))
        return preparer.prepare(str(address), str(mask), chosen, setting)

    return build
