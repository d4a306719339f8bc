"""The number of CPUs that a build may use."""

import os
from pathlib import Path


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that this process may use, given its affinity and any container quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = _read(Path("/proc/self/cgroup")).rpartition("0::/")[2].strip()
    limits = [_read(cgroup / group / "cpu.max") for group in (Path(own), *Path(own).parents)]
    limits.append(" ".join(_read(cgroup / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    for quota, period in (limit.split() for limit in limits if len(limit.split()) == 2):
        if quota.isdecimal():
            cpus = min(cpus, max(1, round(int(quota) / int(period))))
    return cpus


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
