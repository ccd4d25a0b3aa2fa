import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import jax
import pytest

from tests.support import Workspace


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
