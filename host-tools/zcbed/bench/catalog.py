"""The benchmarks, and the rows of each."""

import itertools
from dataclasses import dataclass

from zcbed.bench.closed import REVERTS
from zcbed.bench.model import Case, Method
from zcbed.errors import unknown_name

NIC = "virtio"
THREADED_LOOPBACK = "loopback-threads"
"""As in the report on data movement: each connection has a receiving thread."""

TCP_SIZES = tuple(4096 << shift for shift in (0, 1, 2, 3, 4, 6, 8))
UDP_SIZES = (1400, 4096, 8192, 16384, 32768, 65507)
MESSAGE_SIZES, THREADS = (64, 512, 4096, 65536), (1, 2, 4, 8)
BOTH: tuple[Method, ...] = ("copy", "zerocopy")
MOVEMENTS: tuple[Method, ...] = ("8 sends", "8 iovecs", "zerocopy")
BRIDGED = "veth-bridge"
LOCAL_PATHS = ("lo", BRIDGED)
LOCAL_SIZES = (1, 64, 1024, 4096, 16384, 65536)
TRANSPORTS: tuple[Method, ...] = ("plain", "direct", "ring", "ring+poll", "smc")
PATTERNS = ("request-response", "stream")


@dataclass(frozen=True)
class Benchmark:
    name: str
    summary: str
    cases: tuple[Case, ...]


def _cases(**axes: tuple[object, ...]) -> tuple[Case, ...]:
    combinations = itertools.product(*axes.values())
    return tuple(Case.model_validate(dict(zip(axes, one, strict=True))) for one in combinations)


_READING: dict[str, tuple[object, ...]] = {
    "interval": (1, 32),
    "size": (16384,),
    "method": ("zerocopy",),
}
_FLOWS: dict[str, tuple[object, ...]] = {"protocol": ("tcp", "udp"), "family": ("ipv4", "ipv6")}

_ALL = (
    Benchmark(
        "send-size",
        "copy against zerocopy by the size of a send, and where they break even",
        _cases(size=TCP_SIZES, method=BOTH)
        + _cases(protocol=("udp",), size=UDP_SIZES, method=BOTH)
        + _cases(path=(NIC,), size=(4096, 65536), method=BOTH),
    ),
    Benchmark(
        "data-movement",
        "eight sends, one sendmsg with eight iovecs, and MSG_ZEROCOPY, by size and threads",
        _cases(
            path=(THREADED_LOOPBACK, "closed"),
            size=MESSAGE_SIZES,
            threads=THREADS,
            method=MOVEMENTS,
        ),
    ),
    Benchmark(
        "notification",
        "reading completions after every send and after every 32, by each channel",
        _cases(**_FLOWS, **_READING)
        + _cases(path=(NIC,), **_READING)
        + _cases(**_FLOWS, **_READING, channel=("inline", "address")),
    ),
    Benchmark(
        "revert",
        "the price of each revert to copy, against a plain send",
        _cases(path=("jumbo", *REVERTS), protocol=("tcp", "udp"), size=(16384,), method=BOTH),
    ),
    Benchmark(
        "splice-pair",
        "request-response and streaming between local sockets: TCP, one copy, rings and SMC-D",
        _cases(path=LOCAL_PATHS, method=TRANSPORTS, pattern=PATTERNS, size=LOCAL_SIZES),
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL}


def find_benchmark(name: str) -> Benchmark:
    if (benchmark := BENCHMARKS.get(name.strip().lower())) is None:
        raise unknown_name("benchmark", name, BENCHMARKS)
    return benchmark
