import gc
import os

import pytest
from hypothesis import settings

import modelport  # noqa: F401 - switches telemetry off before any runtime is imported

# Two test processes share the cores, and the threads of OpenMP and BLAS would spend a third of the time spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# With several frameworks in one process, each full collection walks millions of objects.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELPORT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # Tests start hundreds of workers, each of which would otherwise compile the package afresh.
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
        yield
