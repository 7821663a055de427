"""Byte counts."""

from tenspan._core.control_groups import memory_headroom


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def in_units(nbytes: int) -> str:
    """Such as `1572864 bytes (1.5 MiB)`."""
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift:
            return f"{nbytes} bytes ({nbytes / (1 << shift):.4g} {unit})"
    return f"{nbytes} bytes"


def available_host_memory() -> int:
    with open("/proc/meminfo") as report:
        kibibytes = dict(line.split()[:2] for line in report)
    return min(int(kibibytes["MemAvailable:"]) * 1024, memory_headroom())
