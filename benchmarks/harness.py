"""Timing a command and its descendants. run.py says how a module adds figures."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from zcbed.cli.options import progress
from zcbed.errors import ZcbedError
from zcbed.tools import search_path

CHECKOUT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_bytes: int
    baseline_seconds: float | None = None
    """What to divide by, if that is not B."""


@dataclass(frozen=True)
class Figure:
    name: str
    description: str
    target: float
    """The largest ratio that is good enough."""
    measure: Callable[[], Sample]
    prepare: Callable[[], object] = lambda: None
    """Called once before `measure`, to warm the cache."""
    unit: str = "B"
    """Any other name goes with `Sample.baseline_seconds`."""
    memory_target: int = 2 << 30


def timed(
    *argv: str | Path,
    cwd: Path = CHECKOUT,
    env: Mapping[str, str] | None = None,
    status: int = 0,
) -> Sample:
    """Run a command, which must exit with `status`. `env` adds to the environment."""
    words = list(map(str, argv))
    path = os.pathsep.join([str(BIN), search_path()])
    finished, sizes = threading.Event(), [0]
    start = time.monotonic()
    process = subprocess.Popen(
        words,
        cwd=cwd,
        env={**os.environ, "PATH": path, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def watch() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            sizes.append(_resident_bytes(process.pid))

    threading.Thread(target=watch, daemon=True).start()
    try:
        output = process.communicate()[0]
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    finally:
        finished.set()
    seconds = time.monotonic() - start
    if process.returncode != status:
        problem = f"`{shlex.join(words)}` exited with {process.returncode}"
        raise ZcbedError(f"{problem}:\n{output[-3000:]}")
    return Sample(seconds, max(sizes))


def zcbed(*arguments: str | Path, status: int = 0) -> Sample:
    return timed(BIN / "zcbed", *arguments, status=status)


def run_script(main: Callable[[], int]) -> None:
    """Exit with the status of `main`, or with 2 and one message if it reaches no verdict."""
    sys.stdout.reconfigure(line_buffering=True)
    try:
        sys.exit(main())
    except (ZcbedError, KeyboardInterrupt) as problem:
        progress(str(problem) or "interrupted")
        sys.exit(2)


def _resident_bytes(root: int) -> int:
    """Of a process and its descendants. Pages that they share count once for each."""
    children: dict[int, list[int]] = {}
    pages: dict[int, int] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            continue
        children.setdefault(int(fields[1]), []).append(pid)
        pages[pid] = int(fields[21])
    tree = [root]
    for pid in tree:
        tree += children.get(pid, [])
    return sum(pages.get(pid, 0) for pid in tree) * os.sysconf("SC_PAGE_SIZE")
