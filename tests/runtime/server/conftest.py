import functools
import sys
from unittest import mock

import pytest

from tests.driving import ROOT


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def bundle(work):
    """Gives the tiny bundle of that name, from `benchmarks/load_cases`. Its source is beside it."""
    with mock.patch.object(sys, "path", [*sys.path, str(ROOT / "benchmarks")]):
        from load_cases.bundles import build

    return functools.partial(build, work=work)
