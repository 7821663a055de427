"""A container may see every CPU of its host, yet be stopped for using more than its share."""

import contextlib
import math
import sys


def cpu_quota(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The CPUs that this process's control groups allow, rounded up; huge if they set no limit."""
    limits = [sys.maxsize]
    for folder, names in _quota_files(mount, membership):
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a quota of "max"
            quota, period = (int(word) for name in names for word in _words(f"{folder}/{name}"))
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _quota_files(mount: str, membership: str) -> list[tuple[str, list[str]]]:
    """Those of each group and its ancestors, since a container may see only the last of them."""
    try:
        groups = [line.split(":", 2) for line in _words(membership) if line.count(":") >= 2]
    except OSError:
        return []
    files = []
    for _, controllers, path in groups:
        if not controllers:
            root, names = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1
            root, names = f"{mount}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        parts = [root, *filter(None, path.split("/"))]
        files += [("/".join(parts[: depth + 1]), names) for depth in range(len(parts))]
    return files


def _words(path: str) -> list[str]:
    with open(path, errors="surrogateescape") as file:
        return file.read().split()
