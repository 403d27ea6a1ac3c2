"""`make test` leaves out what is marked slow, and `make test-rest` runs just that."""

import pytest

# What a test needs besides PyTorch, transformers, ONNX Runtime and OpenVINO. These are all marked slow.
NEEDS = {
    "TensorFlow": ("backends/tensorflow", "recipes/test_convert_model.py", "runtime/engines/test_conformance.py"),
    "Paddle": ("backends/paddle",),
    "ExecuTorch": ("runtime/engines/test_executorch.py",),
    "Ray": ("batch/test_ray.py", "batch/inference/test_on_ray.py"),
    "Triton": ("build/deploy/test_real_server.py",),
    "an emulator or a browser": ("build/targets", "build/deploy/test_web.py", "build/report/test_browser.py"),
    "a compiler": ("native/test_builds.py", "test_install.py"),
    "upstream's code": ("recipes/upstream",),
}


def needs_more(path):
    """`path` is relative to the folder of the tests."""
    return any(path.is_relative_to(each) for paths in NEEDS.values() for each in paths)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mostly_slow(cases, every):
    """Of many cases of one test, `make test` runs one in so many."""
    return [slow(case) if at % every else case for at, case in enumerate(cases)]
