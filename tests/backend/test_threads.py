"""The thread pool, thread limits and cgroup CPU quotas."""

import math
import threading
import time

import pytest

from jaxnb.backend import cpu_quota, threads
from jaxnb.backend.threads import count_free_cores, run_jobs
from jaxnb.runtime import limit_threads


@pytest.fixture(autouse=True)
def six_cores(monkeypatch):
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 6)


def test_nested_jobs_preserve_order_when_jobs_exceed_threads():
    def run_row_jobs(i):
        return run_jobs(lambda j: (i, j), range(5), parallel=True)

    actual = run_jobs(run_row_jobs, range(50), parallel=True, oversubscribe=True)
    assert actual == [[(i, j) for j in range(5)] for i in range(50)]


def test_error_of_first_job_is_raised():
    def raise_job_error(index):
        raise ValueError(f"job {index}")

    with pytest.raises(ValueError, match="job 0"):
        run_jobs(raise_job_error, range(9), parallel=True)


def test_interrupt_cancels_jobs_in_other_threads():
    caller, completed = threading.current_thread(), []
    started, finished = threading.Event(), threading.Event()

    def run_inner_job(index):
        started.set()
        completed.append(time.sleep(0.01))

    def run_outer_job(_):
        if threading.current_thread() is caller:
            started.wait(10)
            raise KeyboardInterrupt
        try:
            run_jobs(run_inner_job, range(1000), parallel=True)
        finally:
            finished.set()

    with pytest.raises(KeyboardInterrupt):
        run_jobs(run_outer_job, range(2), parallel=True, oversubscribe=True)
    assert finished.wait(30)
    assert len(completed) < 1000


@pytest.mark.parametrize("oversubscribe", [False, True])
@pytest.mark.parametrize("n_jobs", [1, 2, 4, 5])
def test_thread_limit_applies_to_nested_jobs(n_jobs, oversubscribe):
    running, counts = set(), []

    def run_inner_job(_):
        running.add(threading.get_ident())
        time.sleep(0.002)
        counts.append(len(running))
        running.remove(threading.get_ident())

    def run_outer_job(_):
        run_jobs(run_inner_job, range(8), parallel=True)

    with limit_threads(n_jobs):
        for n_outer in (2, 7):
            run_jobs(run_outer_job, range(n_outer), parallel=True, oversubscribe=oversubscribe)
        assert count_free_cores() == n_jobs
    assert max(counts) <= n_jobs
    assert count_free_cores() == 6


def test_nested_jobs_use_all_allowed_threads():
    barrier = threading.Barrier(4, timeout=30)

    def run_outer_job(_):
        run_jobs(lambda _: barrier.wait(), range(2), parallel=True)

    with limit_threads(4):
        run_jobs(run_outer_job, range(2), parallel=True, oversubscribe=True)


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 6), (-1, 6), (-2, 5), (-9, 1), (99, 6)])
def test_n_jobs_follows_joblib_convention(n_jobs, expected):
    with limit_threads(n_jobs):
        assert count_free_cores() == expected
    with limit_threads(2), limit_threads(n_jobs):
        assert count_free_cores() == min(expected, 2)


@pytest.mark.parametrize("n_jobs", [0, 1.5, True, "2"])
def test_invalid_thread_limit_is_rejected(n_jobs):
    with pytest.raises(ValueError, match="Pass a number of threads"), limit_threads(n_jobs):
        pass


CGROUP_V1_FILES = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "200000 100000"}, 2),
        (
            "3:cpu,cpuacct:/docker/1f\n0::/",
            {**CGROUP_V1_FILES, "cpu/cpu.cfs_quota_us": "50000\n"},
            0.5,
        ),
        ("1:cpu:/", {**CGROUP_V1_FILES, "cpu/cpu.cfs_quota_us": "-1\n"}, math.inf),
        *(
            (
                "3:cpu,cpuacct:/docker/1f",
                {f"{mount}/cpu.cfs_period_us": "100000", f"{mount}/cpu.cfs_quota_us": "250000"},
                2.5,
            )
            for mount in ("cpu,cpuacct", "cpuacct,cpu", "cpu,cpuacct/docker/1f")
        ),
        (None, {}, math.inf),
    ],
)
def test_cgroup_quota_limits_usable_cores(cgroups, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroups} if cgroups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = cpu_quota.read_cpu_quota(str(tmp_path))
    assert quota == expected
    monkeypatch.setattr(cpu_quota, "read_cpu_quota", lambda: quota)
    monkeypatch.setattr(cpu_quota.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cpu_quota.count_usable_cores() == math.ceil(min(expected, 64))
