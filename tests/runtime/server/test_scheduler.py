"""The order in which work runs, and what it may take of the memory."""

import json
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from modelport.runtime.core.interruption import Abandoned, check_wanted
from modelport.runtime.server import large_json, responses, tensor_data
from modelport.runtime.server.limits import Refused
from modelport.runtime.server.memory import MemoryBudget, Reservation
from modelport.runtime.server.scheduler import Account, Job, Scheduler
from modelport.runtime.tasks.plain import json_bytes


def submitted(scheduler, function, client="a", tokens=10_000, payload=None, key=None):
    scheduler.submit(job := Job(Account(client), function, payload, tokens, key=key))
    return job


def endless(note=lambda: None):
    def run(payloads):
        while True:
            time.sleep(0.002)
            note()
            check_wanted()

    return run


def abandon(jobs):
    for job in jobs:
        job.is_abandoned = True
    assert all(isinstance(job.result.exception(10), Abandoned) for job in jobs)


def test_a_short_job_ends_among_endless_ones_which_stop_when_they_are_abandoned():
    scheduler = Scheduler(1)
    jobs = [submitted(scheduler, endless()) for _ in range(20)]
    assert submitted(scheduler, lambda _: ["done"], tokens=1).result.result(10) == "done"
    abandon(jobs)


def test_a_client_gets_no_more_time_for_sending_more_requests():
    scheduler, steps = Scheduler(1), []
    jobs = [submitted(scheduler, endless(lambda c=client: steps.append(c)), client) for client in "aaaaab"]
    while len(steps) < 600:
        time.sleep(0.01)
    abandon(jobs)
    assert 0.35 < steps[100:].count("b") / len(steps[100:]) < 0.65


def test_a_long_job_goes_on_under_a_stream_of_short_ones():
    scheduler, steps = Scheduler(1), []
    long = submitted(scheduler, endless(lambda: steps.append(1)))
    short = [submitted(scheduler, lambda _: [time.sleep(0.002)], tokens=1) for _ in range(2)]
    for number in range(200):
        short[number].result.result(10)
        short.append(submitted(scheduler, lambda _: [time.sleep(0.002)], tokens=1))
    abandon([long])
    assert len(steps) > 30


def test_short_work_runs_beside_a_call_that_cannot_be_cut_and_long_work_waits():
    scheduler, release = Scheduler(1), threading.Event()
    stuck = submitted(scheduler, lambda _: [release.wait(20)])
    long, short = (submitted(scheduler, lambda _: [1], tokens=tokens) for tokens in (10_000, 5))
    assert short.result.result(10) == 1 and not long.result.done()
    release.set()
    assert stuck.result.result(10) and long.result.result(10)


def test_bad_input_or_a_panic_fails_only_its_own_job():
    scheduler, release, sizes = Scheduler(1), threading.Event(), []

    def invert(payloads):
        sizes.append(len(payloads))
        return [1 / each for each in payloads]

    def panic(_):
        raise BaseException("panic")

    submitted(scheduler, lambda _: [release.wait(20)], key="same")
    jobs = [submitted(scheduler, invert, tokens=1, payload=each, key="same") for each in (2, 0, 4)]
    release.set()
    assert [job.result.result(10) for job in jobs[::2]] == [0.5, 0.25] and sizes[0] == 3
    assert isinstance(jobs[1].result.exception(10), ZeroDivisionError)
    assert "panic" in str(submitted(scheduler, panic).result.exception(10))
    assert submitted(scheduler, invert, payload=1).result.result(10) == 1


def test_large_requests_leave_room_for_small_ones():
    large, other, small = (Reservation(budget) for budget in [MemoryBudget(6400)] * 3)
    large.resize(5600)
    small.resize(100)
    for size, status in ((101, 429), (5601, 413)):
        with pytest.raises(Refused) as refused:
            other.resize(size)
        assert refused.value.status == status
    large.resize(0)
    other.resize(5000)


TEXTS = strategies.text('a\\",[]{}é😊\n', max_size=9)
DATA = strategies.recursive(
    strategies.integers() | TEXTS, lambda part: strategies.lists(part) | strategies.dictionaries(TEXTS, part)
)


def count_values(data):
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else None
    return 0 if parts is None else max(1, len(parts)) + sum(map(count_values, parts))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(DATA, strategies.integers(1, 9))
def test_json_is_counted_read_and_written_the_same_in_any_chunks(data, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "_CHUNK", size)
        patch.setattr(responses, "_QUICK_VALUES", size)
        quotes, values = large_json.find_strings(body := json.dumps(data, ensure_ascii=size % 2).encode())
        assert values == count_values(data) and large_json.parse_in_steps(body, quotes) == data
        answer = {"data": data, "arrays": [np.arange(24.0).reshape(2, -1), np.array([np.nan] * 12), np.zeros((0, 20))]}
        assert b"".join(responses.json_pieces(answer)) == json_bytes(answer)


@pytest.mark.parametrize("indent", [None, 1])
def test_long_lists_of_numbers_are_lifted_out_of_the_json(indent):
    wanted = [np.random.default_rng(0).standard_normal((40, 300)), np.arange(30_000) + 2**60]
    body = {
        "inputs": [{"data": wanted[0].tolist(), "name": '"data": [1]'}, {"data": [1]}, {"data": wanted[1].tolist()}]
    }
    header, arrays = tensor_data.lift_numbers(json.dumps(body, indent=indent).encode())
    assert json.loads(header)["inputs"] == [
        {"lifted_data": 0, "name": '"data": [1]'},
        {"data": [1]},
        {"lifted_data": 1},
    ]
    assert [each.tolist() for each in arrays] == [each.ravel().tolist() for each in wanted]
    for ending in (b"null]", b"]", b",1]", b"[1]", b"1]]"):
        with pytest.raises(ValueError, match="even list of numbers"):
            tensor_data.lift_numbers(b'{"data": [' + b"1," * 70_000 + ending + b"}")
