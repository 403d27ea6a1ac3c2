import pytest

from tests import warm
from tests.backends.torch.device.models import DEVICE


@pytest.fixture(scope="module", autouse=True)
def cold_workers_for_a_gpu():
    """CUDA does not survive a fork, and a library may start it when it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cuda":
            patch.setattr(warm, "warm_folder", lambda variables: None)
        yield
