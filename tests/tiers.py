"""`make test` leaves out what is marked slow. `make test-all`, and pytest itself, run it."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
