"""Run the tests of PyTorch's artifacts on a device, and time the winners against eager PyTorch and torch.compile.

It downloads nothing. Every contender is prepared in a process of its own, side by side with the tests, and then they
take turns, from NumPy to NumPy. On a GPU, torch.compile gets fp16 autocast and its three modes, and the targets count.
On the CPU the models are small and there is one mode: that shows that the command works, and no more.
"""

import argparse
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from rounds import best_ms

ROOT = Path(__file__).resolve().parents[1]
SPAWNING = multiprocessing.get_context("spawn")
NAMES = ("bert-base", "resnet-50", "whisper-encoder", "recurrent")
MODES = ("default", "reduce-overhead", "max-autotune")
CORES = len(os.sched_getaffinity(0))
THREADS = max(1, CORES // len(NAMES))  # The searches run side by side.
BATCHES, ROUNDS = (1, 32), 3
OVER_EAGER, OVER_COMPILE, LOAD_SECONDS = 3.0, 1.1, 5.0
TIMING_SECONDS = 70  # What is kept for the turns.
LOAD = """
import sys, time
began = time.perf_counter()
import modelport
modelport.load(sys.argv[1])
print(time.perf_counter() - began)
"""


def open_bundle(name, device, folder):
    import modelport

    params, bundle = {"name": name, "small": device == "cpu"}, folder / name
    options = {"to": "pt2", "device": device, "threads": THREADS, "budget": 280, "exact": device == "cpu"}
    modelport.optimize(ROOT / "benchmarks/gpu_models.py", None, bundle, params=params, **options)
    model = modelport.load(bundle)
    return lambda arrays: model(**arrays), model.artifact


def open_torch(name, device, mode):
    """Eager fp32 is PyTorch as it comes, which lets cuDNN use TF32."""
    import torch
    from gpu_models import get_model

    torch.set_num_threads(THREADS)
    model = get_model(name, device == "cpu").to(device)
    forward = model if mode == "eager" else torch.compile(model, mode=mode, dynamic=False)

    def call(arrays):
        with torch.no_grad(), torch.autocast(device, enabled=device == "cuda" and mode != "eager"):
            output = forward(**{key: torch.from_numpy(array).to(device) for key, array in arrays.items()})
        return output.float().cpu().numpy()

    return call, mode


def prepare(name, kind, device, folder):
    from gpu_models import inputs

    call, title = open_bundle(name, device, folder) if kind == "modelport" else open_torch(name, device, kind)
    batches = {rows: inputs(name, device == "cpu", rows) for rows in BATCHES}
    arrays = {rows: {key: each.numpy() for key, each in batch.items()} for rows, batch in batches.items()}
    for each in 3 * list(arrays.values()):
        call(each)
    return title, call, arrays


def contend(pipe, cores, name, kind, device, folder):
    """Sends its title once it is ready, and then the milliseconds for each batch size that it is sent."""
    os.setsid()  # So that its workers and compilers can be stopped with it.
    try:
        with cores:
            title, call, arrays = prepare(name, kind, device, folder)
    except Exception:
        traceback.print_exc()
        return
    pipe.send(title)
    for rows in iter(pipe.recv, None):
        pipe.send(best_ms({title: lambda rows=rows: call(arrays[rows])}, rounds=1, seconds=0.1)[title])


def start(cleanup, *job):
    ours, theirs = SPAWNING.Pipe()
    process = SPAWNING.Process(target=contend, args=(theirs, *job))
    process.start()
    theirs.close()
    cleanup.callback(stop, process)
    return process, ours


def stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def ready(started, deadline):
    """The title and pipe of each contender that is ready in time. The others are stopped."""
    found = {}
    for key, (process, pipe) in started.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(0, deadline - time.monotonic())):
                found[key] = pipe.recv(), pipe
        if key not in found:
            print(f"{key[0]}: {key[1]} failed, or was not ready in time", flush=True)
            stop(process)
    return found


def take_turns(pipes, rows):
    times = {kind: [] for kind in pipes}
    for number in range(ROUNDS):
        for kind in list(pipes)[:: -1 if number % 2 else 1]:
            pipes[kind].send(rows)
            times[kind].append(pipes[kind].recv())
    return {kind: min(each) for kind, each in times.items()}


def report(name, contenders, modes, folder):
    """Prints its rows. Gives whether all was measured, and whether it meets the targets."""
    pipes = {kind: pipe for (model, kind), (_, pipe) in contenders.items() if model == name}
    compiled = [mode for mode in modes if mode in pipes]
    if not ({"modelport", "eager"} <= pipes.keys() and compiled):
        return False, False
    load = float(subprocess.run([sys.executable, "-c", LOAD, folder / name], capture_output=True, check=True).stdout)
    is_met = load < LOAD_SECONDS
    for rows in BATCHES:
        ms = take_turns(pipes, rows)
        best = min(compiled, key=ms.__getitem__)
        over_eager, over_compile = ms["eager"] / ms["modelport"], ms[best] / ms["modelport"]
        is_met &= over_eager >= OVER_EAGER and over_compile >= OVER_COMPILE
        print(
            f"| {name} | {rows} | {contenders[name, 'modelport'][0]} | {ms['modelport']:.2f} | {over_eager:.2f}× "
            f"| {over_compile:.2f}× ({best}) | {load:.1f} |",
            flush=True,
        )
    return len(compiled) == len(modes), is_met


def run_tests(device, folder):
    line = [sys.executable, "-m", "pytest", "-q", "tests/backends/torch/device", "--basetemp", folder / "tests"]
    return subprocess.Popen(line, cwd=ROOT, env=os.environ | {"MODELPORT_TEST_DEVICE": device})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", choices=NAMES, action="append", help="a model; repeat for more")
    parser.add_argument("--seconds", type=float, default=470, help="for all of it; what is not ready then is left out")
    flags, began = parser.parse_args(), time.monotonic()
    names, modes = flags.only or NAMES, MODES if flags.device == "cuda" else MODES[:1]
    deadline = began + flags.seconds - TIMING_SECONDS
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        folder = Path(scratch)
        sys.path.insert(0, str(ROOT / "src"))
        paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=paths, MODELPORT_CACHE_DIR=str(folder / "cache"), HF_HUB_OFFLINE="1")
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # The processes share the cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
        tests = cleanup.enter_context(run_tests(flags.device, folder))
        cleanup.callback(tests.kill)
        jobs = [(name, kind) for kind in ("modelport", *modes, "eager") for name in names]
        cores = SPAWNING.Semaphore(CORES)
        started = {job: start(cleanup, cores, *job, flags.device, folder) for job in jobs}
        contenders = ready(started, deadline)
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(max(0, deadline - time.monotonic()))
        has_passed = tests.poll() == 0
        tests.kill()
        print("\n| Model | Batch | Winner | ms | Over eager fp32 | Over torch.compile | Load, s |\n" + "|---" * 7 + "|")
        is_whole, is_met = map(all, zip(*(report(name, contenders, modes, folder) for name in names), strict=True))
        for _, pipe in contenders.values():
            pipe.send(None)
        for job in contenders:
            started[job][0].join(1)
    targets = f"{OVER_EAGER:g}× eager, {OVER_COMPILE:g}× torch.compile and a load under {LOAD_SECONDS:g} s"
    verdict = "not judged on a CPU" if flags.device == "cpu" else "met" if is_met and is_whole else "missed"
    outcome = "passed" if has_passed else "failed, or did not end in time"
    print(f"\nThe tests {outcome}. The targets, {targets}: {verdict}.")
    print(f"It took {time.monotonic() - began:.0f} s.")
    sys.exit(0 if has_passed and is_whole and verdict != "missed" else 1)


if __name__ == "__main__":
    main()
