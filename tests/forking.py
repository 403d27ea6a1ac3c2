"""Fork after `modelport.load` as servers do, and fail unless every process answers rightly and exits.

python forking.py BUNDLE INPUTS.npz FORMAT,... WAY,...
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading

import numpy as np

import modelport

os.environ["KMP_INIT_AT_FORK"] = "FALSE"  # As importing scikit-learn leaves it.

PATIENCE = 90
bundle, formats, ways = sys.argv[1], sys.argv[3].split(","), sys.argv[4].split(",")
inputs = dict(np.load(sys.argv[2]))


def load_all():
    return [modelport.load(bundle, format, threads=2) for format in formats]


def answers(skipped_rows):
    """Each caller has its own batch size, so that an answer which reaches the wrong one is noticed."""
    given = {name: array[skipped_rows:] if array.ndim else array for name, array in inputs.items()}
    return skipped_rows, [next(iter(model(**given).values())) for model in models]


def in_child(action):
    with tempfile.TemporaryFile() as file:
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            # These take over the stacks of the parent's threads, so that whatever joins one of those now hangs.
            for _ in range(8):
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            pickle.dump(action(), file)
            file.flush()
            sys.exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"the child that was to {action.__name__} ended with {status}"
        file.seek(0)
        return pickle.load(file)  # noqa: S301


def call():
    return [answers(1)]


def load_again():
    models.clear()
    gc.collect()
    models.extend(load_all())
    return [answers(2)]


def in_pool():
    # A worker that ends is replaced from another thread than the one that called the models.
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=2) as pool:
        return pool.map_async(answers, range(6), chunksize=1).get(PATIENCE)


def after_dropping():
    models.clear()
    gc.collect()
    found = in_child(list) + in_child(load_again)
    models.extend(load_all())
    return found


WAYS = {
    "call": lambda: in_child(call),
    "load": lambda: in_child(load_again),
    "pool": in_pool,
    "drop": after_dropping,
    "parent": lambda: [answers(0)],
}
models = load_all()
for skipped_rows, outputs in [found for way in ways for found in WAYS[way]()]:
    for got, wanted in zip(outputs, answers(skipped_rows)[1], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
