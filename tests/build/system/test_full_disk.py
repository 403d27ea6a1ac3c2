import errno

import pytest

from modelport.build.system import cache
from modelport.build.system.cache import Cache
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.rpc import wire
from modelport.runtime.system.full_disk import has_room


def blamed_on_the_model():
    error = InputError("model.py:3: get_model() raised an error. Fix the model file.")
    error.__cause__ = OSError(errno.EDQUOT, "over")
    return error


@pytest.mark.parametrize(
    "error",
    [
        blamed_on_the_model(),
        StepError("it raises: Error while serializing: No space left on device (os error 28)"),
        RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed"),
    ],
)
def test_a_workers_error_from_a_full_disk_names_the_disk_in_any_disguise(error):
    with pytest.raises(InputError, match=r"^out of disk space.*MODELPORT_CACHE_DIR"):
        wire.decode_outcome(has_room, wire.encode_error(error))


@pytest.mark.parametrize(
    "error", [StepError("the worker crashed with SIGBUS"), VerificationError("No artifact passed")]
)
def test_a_failure_is_put_down_to_the_disk_only_if_that_is_full(tmp_path, monkeypatch, error):
    def build(folder):
        raise error

    with pytest.raises(type(error)):
        Cache(tmp_path).fetch("key", build)
    monkeypatch.setattr(cache, "has_room", lambda folder: False)
    with pytest.raises(InputError, match=f"out of disk space while writing {tmp_path}"):
        Cache(tmp_path).fetch("key", build)


def test_room_is_measured_by_writing(tmp_path, monkeypatch):
    assert has_room(tmp_path)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: PTH123, SIM115
    assert not has_room(tmp_path)
