"""What a test raised or recorded, as findings."""

import contextlib

import pytest

from zcbed.errors import KernelFailure, Leak, MissingFeature, RaceFailure, ZcbedError
from zcbed.guest.guest import KernelBug
from zcbed.guest.process import GuestError
from zcbed.kernel.decode import decode_splat
from zcbed.kernel.model import Kernel
from zcbed.plugin.testbed import CPU_HOLD
from zcbed.report.finding import Finding, Kind, findings_in_log

SKIPS = (MissingFeature, pytest.skip.Exception)
_MESSAGE_LIMIT = 8000
_KINDS: tuple[tuple[Kind, tuple[type[BaseException], ...]], ...] = (
    ("leak", (Leak,)),
    ("ledger", (KernelFailure,)),
    ("check", (AssertionError, GuestError, pytest.fail.Exception)),
    ("error", (BaseException,)),
)


def findings_of(error: BaseException, item: pytest.Item, kernel: Kernel) -> list[Finding]:
    if isinstance(error, SKIPS):
        return []
    if isinstance(error, KernelBug):
        found = findings_in_log(error.what, decode_splat(kernel, error.log))
        for finding in found if CPU_HOLD in item.stash else ():
            finding.interleaving = item.stash[CPU_HOLD].suspect
        return found
    if isinstance(error, ZcbedError):
        return [Finding(kind="error", message=str(error)[:_MESSAGE_LIMIT])]
    kind = next(kind for kind, types in _KINDS if isinstance(error, types))
    message, place = str(error), _place_in_test(error, item)
    if kind == "error":
        message = f"{type(error).__name__}: {error}"
        with contextlib.suppress(AttributeError):  # A fixture that does not exist.
            message = error.formatrepr().errorstring  # type: ignore[attr-defined]
    order = error.interleaving if isinstance(error, RaceFailure) else None
    return [Finding(kind=kind, message=message[:_MESSAGE_LIMIT], place=place, interleaving=order)]


def _place_in_test(error: BaseException, item: pytest.Item) -> str | None:
    entries = pytest.ExceptionInfo.from_exception(error).traceback if error.__traceback__ else ()
    for entry in reversed(entries):
        if entry.path == item.path:
            return f"{item.path.name}:{entry.lineno + 1}: {' '.join(str(entry.statement).split())}"
    return None
