import os

import psutil
import pytest

from modelport.runtime.rpc.memory import MEMORY_SHARE, default_memory_limit
from modelport.runtime.system import cgroups
from modelport.runtime.system.cpu import default_threads


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process into these groups, on a machine with 16 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNTS", tmp_path)

    def contain(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return contain


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


CASES = {
    "v2": ("0::/", {"cpu.max": "400000 100000"}, 4),
    "v2 without a limit": ("0::/", {"cpu.max": "max 100000"}, 16),
    "another period": ("0::/", {"cpu.max": "150000 50000"}, 3),
    "a fraction": ("0::/", {"cpu.max": "250000 100000"}, 2),
    "under one core": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "more than the machine has": ("0::/", {"cpu.max": "6400000 100000"}, 16),
    "a tighter parent": ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
    "another group's limit": ("0::/pod/app", {"app/cpu.max": "100000 100000", "pod/app/cpu.max": "max 100000"}, 16),
    "v1": ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", version_1("cpu,cpuacct/job", 300_000), 3),
    "v1 without a limit": ("1:cpu:/", version_1("cpu", -1), 16),
    "v1 under the host's name": ("2:cpuacct,cpu:/docker/abc", version_1("cpu", 200_000), 2),
    "v1 nested in a container": ("1:cpu:/docker/abc/job", version_1("cpu", -1) | version_1("cpu/job", 500_000), 5),
    "unreadable": ("nonsense", {"cpu.max": ""}, 16),
}


@pytest.mark.parametrize(("membership", "files", "threads"), CASES.values(), ids=CASES)
def test_the_default_thread_count_keeps_within_the_cpu_quota(contain, membership, files, threads):
    contain(membership, files)
    assert default_threads() == threads


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": 1000, "pod/app/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_a_workers_memory_keeps_within_the_tightest_group(contain, membership, files):
    contain(membership, files)
    assert default_memory_limit() == int(MEMORY_SHARE * 1000)
