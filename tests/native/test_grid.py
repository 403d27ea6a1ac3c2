"""How work is cut into tasks, and that no answer depends on it."""

import ctypes
import math

import numpy as np
import pytest

from modelport.runtime.engines.onnx.kernels import LIBRARY, usable_paths
from tests.native.draws import random_nodes
from tests.native.nodes import in_runtime
from tests.tiers import slow


class Work(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("rows", "columns")),
        *((name, ctypes.c_double) for name in ("cell_cost", "row_cost", "column_cost", "task_cost")),
        ("is_repeated", ctypes.c_bool),
    ]


def plan(work, threads):
    parts = (ctypes.c_int64 * 2)()
    ctypes.CDLL(str(LIBRARY)).modelport_plan_grid(ctypes.byref(work), ctypes.c_int64(threads), parts)
    return tuple(parts)


def busy_share(work, threads):
    rows, columns = plan(work, threads)
    largest = math.ceil(work.rows / rows) * math.ceil(work.columns / columns)
    return work.rows * work.columns / (largest * math.ceil(rows * columns / threads) * threads)


def test_no_task_is_empty_and_a_thread_gets_at_most_eight():
    rng = np.random.default_rng(0)
    for threads in range(1, 129):
        for _ in range(30):
            work = Work(*np.ceil(np.exp(rng.uniform(0, 9, 2))).astype(int).tolist(), *np.exp(rng.uniform(0, 12, 4)))
            rows, columns = plan(work, threads)
            assert 1 <= rows <= work.rows and 1 <= columns <= work.columns
            assert rows * columns <= (8 * threads if threads > 1 else 1)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(2000, 576, 1536), (512, 768, 768), (12544, 288, 64)])
def test_a_large_product_keeps_any_number_of_threads_busy(rows, inputs, outputs):
    work = Work(math.ceil(rows / 6), outputs // 16, 3 * inputs, 6 * inputs, 2 * inputs)
    assert min(busy_share(work, threads) for threads in range(1, 129)) > 0.85


def test_one_row_is_cut_by_its_columns_and_little_work_is_not_cut():
    assert plan(Work(1, 192, 2000, 900, 8000), 16)[1] >= 16
    assert plan(Work(8, 8, 20), 16) == (1, 1)


@pytest.mark.parametrize("threads", [5, slow(64)])
def test_the_answers_have_the_same_bytes_on_any_number_of_threads(threads):
    for node in random_nodes()[threads % 3 :: 3]:
        alone, shared = (in_runtime(node, usable_paths()[0], threads=each) for each in (1, threads))
        for one, other in zip(alone, shared, strict=True):
            np.testing.assert_array_equal(one, other, err_msg=str(node))
