"""Programs from Debian, with the verdicts that their sources call for."""

import re
import tempfile
from pathlib import Path

import pytest
from planted import original

from zcbed.kernel.apt import Archive
from zcbed.resources import cached
from zcbed.tools import run_tool

pytestmark = pytest.mark.slow

SELFTESTS = "tools/testing/selftests"
TARGET = ("-4", "-D", "{address}", "-p", "{port}")


def selftest(name, *flags, edit=lambda source: source):
    headers = {
        f"{SELFTESTS}/kselftest.h": f"{SELFTESTS}/kselftest.h",
        "include/io_uring/mini_liburing.h": "tools/include/io_uring/mini_liburing.h",
        "include/linux/io_uring.h": "tools/include/uapi/linux/io_uring.h",
    }
    for ours, theirs in headers.items():
        Path(ours).parent.mkdir(parents=True, exist_ok=True)
        Path(ours).write_text(original(theirs))
    source = Path(f"{SELFTESTS}/net/{name}.c")
    source.parent.mkdir()
    source.write_text(edit(original(str(source))))
    run_tool(["gcc", "-g", "-O2", "-Iinclude", "-o", name, source, *flags])
    return f"./{name}"


def liburing_example():
    def fetch(entry):
        with tempfile.TemporaryDirectory(dir=entry) as state:
            archive = Archive(Path(state), ["bookworm"], "amd64")
            run_tool(["dpkg-deb", "-x", archive.download(archive.newest("liburing-dev")), entry])

    usr = cached("test-tools", "liburing-dev", fetch) / "usr"
    source = usr / "share/doc/liburing-dev/examples/send-zerocopy.c"
    library = usr / "lib/x86_64-linux-gnu/liburing.a"
    run_tool(["gcc", "-g", "-O2", "-D_GNU_SOURCE", f"-I{usr}/include", "-o", "zc", source, library])
    return "./zc"


def counts(report):
    found = re.fullmatch(r"of (\d+) sends, (\d+) zerocopy and (\d+) copied", report.notes[0])
    return tuple(map(int, found.groups()))


@pytest.mark.parametrize(("protocol", "size"), [("tcp", "60000"), ("udp", "1400")])
def test_msg_zerocopy_passes_and_gives_up_when_refused(audit, protocol, size):
    """Its payload is constant, it counts ranges, and any errno but EAGAIN ends it."""
    report = audit(selftest("msg_zerocopy"), *TARGET, "-z", "-t1", "-s", size, protocol)
    assert report.outcomes == {"pass"}
    sends, zerocopy, _ = counts(report)
    assert sends == zerocopy
    assert any(re.search("status 1: .*No buffer space", note) for note in report.notes)


def test_msg_zerocopy_with_its_own_receiver(audit):
    """That must outlast the sender. The datagrams exceed the MTU, and so are copied."""
    program = selftest("msg_zerocopy")
    options = (*TARGET, "-s", "4000")
    peer = " ".join([program, *options, "-t600", "-r", "udp"])
    report = audit(program, *options, "-t1", "-z", "udp", peer=peer)
    assert report.outcomes == {"pass"}
    assert counts(report)[1] == 0
    assert report.notes[1].endswith("copied in __ip_append_data, for the send call itself")


def test_msg_zerocopy_is_not_to_blame_for_a_port_that_is_closed(audit):
    report = audit(selftest("msg_zerocopy"), *TARGET, "-p9", "-t5", "-s1400", "-z", "udp")
    assert "fail" not in report.outcomes
    [finding] = report.findings("prompt")
    assert "failed with ECONNREFUSED" in finding.evidence


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_liburings_example_passes(audit, protocol):
    """It counts each F_MORE, and waits for as many notifications. Its file is a fixed one."""
    report = audit(liburing_example(), *TARGET, "-t1", "-s1400", "-n4", "-z1", "-b0", protocol)
    assert report.outcomes == {"pass"}
    sends, zerocopy, _ = counts(report)
    assert sends == zerocopy


def test_io_uring_zerocopy_tx_passes(audit):
    """It counts in the same way, and mixes in ordinary sends and registered buffers."""
    program = selftest("io_uring_zerocopy_tx")
    assert audit(program, *TARGET, "-t1", "-s1400", "-n8", "-m3", "tcp").outcomes == {"pass"}


def test_tcp_mmap_never_reads_a_completion(audit):
    """Its source has no MSG_ERRQUEUE. The file that it sends is cut down from 32 GiB."""

    def shorten(source):
        assert "MSG_ERRQUEUE" not in source and "FILE_SZ (1ULL << 35)" in source
        return source.replace("FILE_SZ (1ULL << 35)", "FILE_SZ (1ULL << 21)")

    program = selftest("tcp_mmap", "-pthread", "-lcrypto", edit=shorten)
    report = audit(program, "-4", "-z", "-H", "{address}", "-p", "{port}")
    for condition in report.results:
        [finding] = report.findings(condition)
        assert "never read the completion of send 1 " in finding.message
        assert re.match(r"main \(tcp_mmap\.c:\d+\)", finding.place)
