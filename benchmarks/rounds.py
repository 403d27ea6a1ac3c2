"""Time several calls side by side in this process."""

import time


def settle():
    """Let a runtime's threads stop spinning before the next contender starts. Peers run this without modelport."""
    for _ in range(60):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            break


def best_ms(calls, rounds=9, seconds=0.2):
    """Each call's least mean time over alternating rounds. Other work on the machine only ever adds time."""
    times = {name: [] for name in calls}
    for call in calls.values():
        for _ in range(3):
            call()
    for number in range(rounds):
        for name in list(calls)[:: -1 if number % 2 else 1]:
            settle()
            started, count = time.perf_counter(), 0
            while not count or time.perf_counter() - started < seconds:
                calls[name]()
                count += 1
            times[name].append(1000 * (time.perf_counter() - started) / count)
    return {name: min(each) for name, each in times.items()}
