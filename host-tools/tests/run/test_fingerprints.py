"""A log is cut into its reports, and a fingerprint tells bugs apart and nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.machine.splats import COMPLAINT
from zcbed.report.finding import Finding, findings_in_log

TRACE = (
    "Call Trace:\n ? stale_{n}+0x{n:x}/0x900\n dump_stack_lvl+0x4/0x80\n {caller}+0x{n:x}/0x900\n"
)
REPORTS = {
    "warning": "WARNING: CPU: {n} PID: {n} at net/a.c:{n} f+0x{n:x}/0x900\n" + TRACE,
    "newer warning": "WARNING: net/a.c:{n} at g.isra.{n}+0x{n:x}/0x900, CPU#{n}: ip/{n}\n" + TRACE,
    "refcount": "refcount_t: underflow; use-after-free.\n"
    "WARNING: CPU: 0 PID: {n} at lib/refcount.c:28 refcount_warn_saturate+0x{n:x}/0x900\n" + TRACE,
    "kasan": "BUG: KASAN: slab-use-after-free in h+0x{n:x}/0x900 (net/b.c:{n})\n" + TRACE,
    "lockdep": "WARNING: inconsistent lock state\nagent/{n} takes:\n" + TRACE,
    "one line": "__sk_destruct: optmem leakage ({n} bytes) detected\n",
    "checksum": "virtio_net virtio1 eth0: hw csum failure\n" + TRACE,
    "leak": "unreferenced object 0xffff8880{n:08x} (size 64):\n  backtrace (crc {n:x}):\n"
    "    kmemleak_alloc+0x4/0x80\n    {caller}+0x{n:x}/0x900\n",
    "oops": "BUG: unable to handle page fault for address: ffff8880{n:08x}\nOops: 0000 [#1] SMP\n"
    + TRACE
    + "Kernel panic - not syncing: Fatal exception in interrupt\n",
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def log_of(names, n=1, caller="tcp_sendmsg"):
    text = "".join(REPORTS[name].format(n=n, caller=caller) for name in names)
    return "".join(f"[   {n}.000000] {line}\n" for line in text.splitlines())


def fingerprints(*arguments, **options):
    log = log_of(*arguments, **options)
    text = "\n".join(line.partition("] ")[2] for line in log.splitlines())
    return [finding.fingerprint for finding in findings_in_log(COMPLAINT, text)]


@seeded
@given(st.lists(st.sampled_from(sorted(REPORTS)), min_size=1, unique=True), st.integers(0, 9999))
def test_each_report_is_one_finding_whatever_its_numbers_and_neighbours(names, number):
    found = fingerprints(names, number)
    assert found == [fingerprints([name])[0] for name in names]
    assert len(set(found)) == len(names)


@pytest.mark.parametrize("name", sorted(set(REPORTS) - {"one line"}))
def test_another_caller_is_another_finding(name):
    assert fingerprints([name], caller="ip_xmit") != fingerprints([name], caller="ip6_xmit")


@pytest.mark.parametrize(
    ("names", "kinds"),
    [(["warning"], ["splat", "crash"]), (["warning", "oops"], ["splat", "crash"]), ([], ["crash"])],
)
def test_a_lost_guest_is_a_finding_beside_its_warnings(names, kinds):
    assert [finding.kind for finding in findings_in_log("the guest died", log_of(names))] == kinds


@pytest.mark.parametrize(
    ("message", "place", "same"),
    [
        ("assert <Flow at 0x7f0000000222> == 1", "a.py:99: assert flow == 1", True),
        ("assert <Flow at 0x7f0000000111> == 2", "a.py:10: assert flow == 1", False),
        ("assert <Flow at 0x7f0000000111> == 1", "a.py:10: assert other == 1", False),
    ],
)
def test_a_check_is_known_by_its_values_and_statement(message, place, same):
    first = Finding(
        kind="check",
        message="assert <Flow at 0x7f0000000111> == 1",
        place="a.py:10: assert flow == 1",
    )
    other = Finding(kind="check", message=message, place=place)
    assert (first.fingerprint == other.fingerprint) == same
