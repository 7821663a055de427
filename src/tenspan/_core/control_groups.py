"""A container may see all its host's CPUs and memory, yet be stopped for using over its share."""

import contextlib
import math
import sys


def cpu_quota(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The CPUs that this process's control groups allow, rounded up; huge if they set no limit."""
    limits = [sys.maxsize]
    for folder, is_unified in _folders("cpu", mount, membership):
        names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a quota of "max"
            quota, period = (int(word) for name in names for word in _words(f"{folder}/{name}"))
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def memory_headroom(mount: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int:
    """The bytes that those groups could still give, since the kernel would evict their files."""
    limits = [sys.maxsize]
    for folder, is_unified in _folders("memory", mount, membership):
        names = ["max", "current"] if is_unified else ["limit_in_bytes", "usage_in_bytes"]
        with contextlib.suppress(OSError, ValueError, LookupError):
            limit, used = (int(*_words(f"{folder}/memory.{name}")) for name in names)
            words, total = _words(f"{folder}/memory.stat"), "" if is_unified else "total_"
            counts = dict(zip(words[::2], words[1::2], strict=True))
            files = sum(int(counts[f"{total}{state}_file"]) for state in ("active", "inactive"))
            limits.append(limit - used + files)
    return min(limits)


def _folders(controller: str, mount: str, membership: str) -> list[tuple[str, bool]]:
    """Those of each group and its ancestors, since a container may see only the last of them."""
    try:
        groups = [line.split(":", 2) for line in _words(membership) if line.count(":") >= 2]
    except OSError:
        return []
    folders = []
    for _, controllers, path in groups:
        if not controllers or controller in controllers.split(","):
            root = f"{mount}/{controller}" if controllers else mount  # Version 1 has one for each.
            parts = [root, *filter(None, path.split("/"))]
            folders += [("/".join(parts[: n + 1]), not controllers) for n in range(len(parts))]
    return folders


def _words(path: str) -> list[str]:
    with open(path, errors="surrogateescape") as file:
        return file.read().split()
