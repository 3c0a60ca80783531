"""Which allocations fail_nth() counts. Debian's kernels have no fault injection."""

from pathlib import Path

import pytest
from commands import outcomes, zcbed

COUNTING = """
import itertools

from zcbed.testing import MSG_ZEROCOPY, Injection, Tap, on

PAGES = 14


def allocations_of_a_copied_send(injection, flow):
    buffer = flow.buffer(PAGES * 4096)
    arguments = (flow.socket.fd, buffer.address, len(buffer), MSG_ZEROCOPY, None, 0)
    for nth in itertools.count(1):
        call, failed = injection.fail_nth(nth, "sendto", *arguments)
        if call.outcome() == "ok":
            flow.record(call, [buffer], MSG_ZEROCOPY)
        flow.completions()
        if not failed:
            return nth - 1


@on("loopback", protocol="udp", family="ipv4")
def test_counts(new_flow, trial):
    trial.set_mtu(65536)
    flow, injection = new_flow(), trial.keep(Injection(trial.guest))
    # A capture copies in the sender's context; delivery would in a softirq, uncounted.
    for sock in (trial.keep(Tap(trial.guest, flow.path.device)), flow.receiver):
        sock.reject_everything()
    assert allocations_of_a_copied_send(injection, flow) > PAGES
    injection.spare_pages()
    with injection.no_atomic_pages():
        pass
    assert 0 < allocations_of_a_copied_send(injection, flow) < PAGES
"""


@pytest.mark.slow
def test_spared_pages_stay_spared():
    Path("test_mine.py").write_text(COUNTING)
    zcbed("run", "--kernel", "debian-source:6.12", "--out", "out", "test_mine.py")
    assert list(outcomes("out").values()) == ["pass"]
