import gc
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import modelport  # noqa: F401 - switches telemetry off before any runtime is imported
from tests import warm
from tests.tiers import needs_more

HERE = Path(__file__).resolve().parent

# Two test processes share the cores, and the threads of OpenMP and BLAS would spend a third of the time spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# With several frameworks in one process, each full collection walks millions of objects.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Tests start hundreds of processes, each of which would otherwise compile the package afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("MODELPORT_OBJECTS", str(HERE.parent / "build/objects"))
warm.install()
warm.stop_spinning()


def pytest_configure(config):
    """pytest-xdist's processes inherit the variable, and so share the warm processes."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="warm-")
        config.add_cleanup(folder.cleanup)
        Path(folder.name, "variables").write_text(json.dumps({**os.environ, "OPENBLAS_NUM_THREADS": "1"}))
        os.environ[warm.FOLDER] = folder.name
    config.warm_folder = os.environ[warm.FOLDER]


def pytest_ignore_collect(collection_path, config):
    """So that `make test` does not import what it will not use."""
    is_test = collection_path.is_relative_to(HERE)
    return (config.option.markexpr == "not slow" and is_test and needs_more(collection_path.relative_to(HERE))) or None


def pytest_itemcollected(item):
    if needs_more(item.path.resolve().relative_to(HERE)):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    os.environ[warm.FOLDER] = "" if item.get_closest_marker("cold") else item.config.warm_folder
    name = item.nodeid.lower()
    os.environ[warm.SOURCE] = next((kind for kind in ("paddle", "tensorflow") if kind in name), "torch")
    # A test's random model must not hang on which tests ran before it.
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELPORT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
