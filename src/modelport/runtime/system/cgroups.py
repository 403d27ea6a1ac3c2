"""The control groups that limit this process, as a container's do."""

import contextlib
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")


def group_folders(controller: str) -> list[Path]:
    """This process's group and all above it, in version 1 and in version 2. The limit of each one applies."""
    folders: list[Path] = []
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers:
                folders += _levels(_MOUNTS, name)
            elif controller in controllers.split(","):
                mount = _MOUNTS / controllers
                folders += _levels(mount if mount.is_dir() else _MOUNTS / controller, name)
    return folders


def _levels(mount: Path, name: str) -> list[Path]:
    """A container may be told its group's name on the host, although only the end of that path is mounted."""
    parts = Path(name.lstrip("/")).parts
    tails = (Path(*parts[start:]) for start in range(len(parts)))
    group = next((tail for tail in tails if (mount / tail).is_dir()), Path())
    return [mount / level for level in (group, *group.parents)]


def cpu_quota() -> float | None:
    """How many cores' worth of time this process may use. None if there is no limit."""
    quotas = []
    for folder in group_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0 and period > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)
