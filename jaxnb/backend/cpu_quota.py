"""The number of usable CPU cores, from the affinity mask and the cgroup CPU quota.

`joblib.cpu_count` reads neither a "cpu,cpuacct" mount nor the quota of a nested cgroup.
"""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path


def count_usable_cores() -> int:
    """Return the size of the CPU affinity mask, limited to the cgroup quota.

    A container reports all of the host's cores, but is throttled when it exceeds its quota.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, read_cpu_quota()))


@cache
def read_cpu_quota(root: str = "/") -> float:
    """Return the minimum quota in cores of this process's cgroups and their parents, or inf."""
    try:
        cgroups = Path(root, "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return math.inf
    directories = []
    for cgroup in cgroups:
        controllers, _, path = cgroup.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            base = Path(root, "sys/fs/cgroup")
            # cgroup v1 names a mount after its controllers, in any order: "cpu" or "cpu,cpuacct".
            v1_mounts = [mount for mount in base.glob("*") if "cpu" in mount.name.split(",")]
            mounts = v1_mounts if controllers else [base]
            # In a container, the path can be the host's while the mount is the container's cgroup,
            # so every parent path is a candidate.
            cgroup_path = Path(path.lstrip("/"))
            directories += [
                mount / subpath
                for mount in mounts
                for subpath in (cgroup_path, *cgroup_path.parents)
            ]
    return min(map(read_cgroup_quota, directories), default=math.inf)


def read_cgroup_quota(directory: Path) -> float:
    """Return the CPU quota in cores of the cgroup in `directory`, or inf if it has none.

    An unlimited quota is written as "max" in cgroup v2, and as -1 in cgroup v1.
    """
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join((directory / name).read_text() for name in filenames)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf
