import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.rpc.worker import InProcess, Worker
from tests.runtime.rpc import worker_tasks as tasks

pytestmark = pytest.mark.cold


@pytest.fixture(scope="module")
def worker():
    with Worker("test") as shared:
        yield shared


@pytest.fixture(params=["worker", "in-process"])
def executor(request, worker):
    return worker if request.param == "worker" else InProcess()


def have_ended(pids, seconds=20):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, pids))


def test_values_keep_their_types_and_infinities(executor):
    parcel = tasks.Parcel(Path("a b/é\udcff"), (1, "2"), {3: math.inf}, {"low": -math.inf, "none": None})
    assert executor.call(tasks.echo, parcel, times=2) == (parcel, parcel)
    (back,) = executor.call(tasks.echo, tasks.Parcel(Path(), (), {0: math.nan}, {}))
    assert math.isnan(back.scores[0])


def test_messages_larger_than_a_pipe_arrive_whole(worker):
    assert worker.call(tasks.reverse, "a\n" * 1_000_000) == "\na" * 1_000_000


@pytest.mark.parametrize(
    ("kind", "raised", "message"),
    [
        ("InputError", InputError, "first\nsecond"),
        ("VerificationError", VerificationError, "first\nsecond"),
        ("StepError", StepError, "first\nsecond"),
        ("OSError", StepError, "OSError: first"),
        ("SystemExit", StepError, "SystemExit: first"),
    ],
)
def test_own_errors_pass_whole_and_others_become_one_line(executor, kind, raised, message):
    with pytest.raises(raised) as caught:
        executor.call(tasks.fail, kind)
    assert str(caught.value) == message


def test_one_process_serves_many_tasks_and_survives_their_errors(worker):
    worker.call(tasks.reverse, "")
    pid = worker.pid
    with pytest.raises(StepError):
        worker.call(tasks.fail, "KeyError")
    assert worker.pid == pid != os.getpid()
    assert worker.rss() > 1e6


@pytest.mark.parametrize("verbose", [False, True])
def test_what_a_task_prints_never_reaches_stdout(capfd, verbose):
    with Worker("test", verbose=verbose) as worker:
        worker.call(tasks.shout, True)
        with pytest.raises(StepError):
            worker.call(tasks.fail, "KeyError")
    out, err = capfd.readouterr()
    assert out == ""
    assert [text in err for text in ("from python", "from native code", "Traceback")] == [verbose] * 3


def test_in_process_prints_go_to_stderr(capsys):
    InProcess().call(tasks.shout, False)
    assert tuple(capsys.readouterr()) == ("", "from python\n")


@pytest.mark.parametrize(("how", "said"), [("segfault", "SIGSEGV"), ("abort", "SIGABRT"), ("exit", "status 3")])
def test_a_death_is_named_with_the_log_and_costs_one_call(worker, how, said):
    with pytest.raises(StepError, match=f"{said}.*\n(.*\n)*  last words"):
        worker.call(tasks.die, how)
    assert (worker.pid, worker.rss()) == (None, 0)
    assert worker.call(tasks.reverse, "ab") == "ba"


def test_a_hang_is_killed_at_the_time_limit():
    with Worker("test") as worker:
        with pytest.raises(StepError, match=r"timed out after 0\.2 s"):
            worker.limited(0.2).call(tasks.sleep, 60)
        assert worker.pid is None


def test_a_task_over_the_memory_limit_is_killed():
    with Worker("test", memory_limit=200 << 20) as worker, pytest.raises(StepError, match="out of memory"):
        worker.call(tasks.hoard, 250)


def test_on_start_restores_state_after_every_restart_and_keeps_the_pending_limit():
    with Worker("test", on_start=lambda new: new.limited(600).call(tasks.remember, word="model")) as worker:
        assert worker.pid is None
        worker.start()
        assert worker.call(tasks.remember) == ["model"]
        worker.close()
        with pytest.raises(StepError, match=r"after 0\.2 s"):
            worker.limited(0.2).call(tasks.sleep, 60)
        assert worker.limited(60).call(tasks.remember) == ["model"]
        os.kill(worker.pid, signal.SIGKILL)
        while worker.pid:
            time.sleep(0.01)
        assert worker.call(tasks.remember) == ["model"]


def test_a_failed_on_start_leaves_no_half_prepared_worker():
    with Worker("test", on_start=lambda new: new.call(tasks.fail, "InputError")) as worker:
        with pytest.raises(InputError):
            worker.call(tasks.remember)
        assert worker.pid is None


def test_a_closed_or_forgotten_worker_leaves_no_process():
    before = set(psutil.Process().children())
    closed, forgotten = Worker("closed"), Worker("forgotten")
    closed.start()
    forgotten.start()
    closed.close()
    del forgotten
    assert set(psutil.Process().children()) <= before


def test_a_closure_is_refused_before_any_process_starts():
    with pytest.raises(TypeError, match="top level"):
        Worker("test").call(lambda: None)


def test_an_unusable_interpreter_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="--python"):
        Worker("test", python=str(tmp_path / "absent")).call(tasks.remember)
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    with pytest.raises(InputError, match=r"(?s)cannot run a worker.*No module named"):
        Worker("test", python=str(bare)).call(tasks.remember)


PARENT = """
from tests.runtime.rpc import worker_tasks
from modelport.runtime.rpc.worker import Worker
try:
    Worker("test", verbose=True).call(worker_tasks.hold_the_gil_beside_a_child)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_in_native_code_and_its_child_end_with_the_parent(ending):
    with subprocess.Popen(
        [sys.executable, "-c", f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{PARENT}"],
        cwd=Path(__file__).parents[3],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        pids = [int(pid) for pid in parent.stderr.readline().split()]
        pids += [child.pid for child in psutil.Process(parent.pid).children()]
        os.killpg(parent.pid, ending)
        assert have_ended(pids)
        assert "Traceback" not in parent.stderr.read()
