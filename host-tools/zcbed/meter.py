"""A bar for long work, if standard error is a terminal."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int, int, str], None]
"""Takes how much is done, how much there is, and a remark."""


def on_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def meter(title: str, otherwise: Advance = lambda *_: None) -> Iterator[Advance]:
    """The bar appears with the first count. Lines that are printed meanwhile go above it."""
    if not on_terminal():
        yield otherwise
        return
    display, task = _display(), None

    def advance(done: int, total: int, remark: str) -> None:
        nonlocal task
        if task is None:
            task = display.add_task(title, completed=done, total=total, remark=remark)
            display.start()
        display.update(task, completed=done, total=total, remark=remark)

    try:
        yield advance
    finally:
        if task is not None:
            display.remove_task(task)
            if not display.tasks:
                display.stop()


@functools.cache
def _display() -> "Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("left  {task.fields[remark]}", markup=False),
        console=console.Console(file=sys.stderr, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
