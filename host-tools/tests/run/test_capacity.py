"""How many guests a run uses."""

import os

import pytest
from fake_kernels import write

from zcbed.engine.capacity import room_for_guests
from zcbed.engine.dispatch import Job
from zcbed.engine.plan import Plan
from zcbed.options import SuiteOptions
from zcbed.report.model import Result

GIB = 1 << 30
GROUP = "sys/fs/cgroup/ci"


@pytest.mark.parametrize(
    ("cpus", "free_gib", "files", "guests"),
    [
        (8, 64, {}, 8),
        (256, 512, {}, 32),
        (8, 3, {}, 3),
        (8, 0, {}, 1),
        (8, 64, {f"{GROUP}/job/memory.max": "max\n", f"{GROUP}/job/cpu.max": "max 100000\n"}, 8),
        (8, 64, {f"{GROUP}/memory.max": f"{2 * GIB}\n"}, 2),
        (8, 64, {"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
    ],
)
def test_guests_fit_the_host_and_its_container(
    tmp_path, monkeypatch, cpus, free_gib, files, guests
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    proc = {"proc/meminfo": f"MemAvailable: {free_gib << 20} kB", "proc/self/cgroup": "0::/ci/job"}
    assert room_for_guests(GIB, write(tmp_path, proc | files)) == guests


@pytest.mark.parametrize(
    ("file", "count", "plan", "seats"),
    [
        ("guest-tests/a.py", 1, {"keyword": "a"}, 1),
        ("guest-tests/a.py", 350, {"keyword": "a"}, 3),
        ("mine.py", 350, {"tests": ("mine.py",)}, 1),
        ("mine.py", 350, {"tests": ("mine.py",), "jobs": 4}, 4),
    ],
)
def test_a_selection_gets_the_guests_that_it_is_worth(file, count, plan, seats):
    job = Job(Plan(SuiteOptions(), **plan), None)
    job.tests = [Result(id=f"{file}::test_{n}", outcome="pass") for n in range(count)]
    job.stretches = [[test.id for test in job.tests]]
    assert sum(map(job.has_work_for, range(4))) == seats
