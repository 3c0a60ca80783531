"""The guest suite on Debian's 6.12, from the start of `zcbed run` to its exit."""

import functools

from harness import Figure, Sample, zcbed

from zcbed.net.topology import CORE_TOPOLOGIES

ONE_TEST = "paths/test_copied_flag.py::test_ee_code_follows_the_path[virtio-tcp-ipv4-one]"
TCPDUMP_TEST = "capture/test_tcpdump.py::test_tcpdump_turns_zerocopy_into_copied"
DEBUG_KERNEL = ("--kernel", "debian-source:latest", "--patch", "fixes", "--profile", "debug")


def run(*selection: str) -> Sample:
    return zcbed("run", "--kernel", "debian:6.12", "--accel", "tcg", *selection)


def one_test() -> Sample:
    return run(ONE_TEST)


def core_suite() -> Sample:
    return run(*(f"--topology={name}" for name in CORE_TOPOLOGIES), "paths", TCPDUMP_TEST)


def device_tests() -> Sample:
    """Start-up and the first boot are paid for by the rest of the suite."""
    alone, together = one_test(), run(ONE_TEST, "device", "vhost")
    return Sample(together.seconds - alone.seconds, together.peak_bytes)


def debug_suite() -> Sample:
    """With its boots, as on a kernel that has just been built."""
    return zcbed("run", *DEBUG_KERNEL, "--accel", "tcg", "--fresh-boot")


def build_debug_kernel() -> Sample:
    return zcbed("build", *DEBUG_KERNEL)


# A guest is saved for the NICs and boot arguments of a selection, so each is run twice.
warm_cache = functools.cache(one_test)

FIGURES = [
    Figure("one-test", "one test, start to exit", 0.1, one_test, warm_cache),
    Figure("core-suite", "paths and tcpdump on the 8 core topologies", 2, core_suite, core_suite),
    Figure("device-tests", "what the device and vhost tests add", 1.5, device_tests, device_tests),
    Figure("default-suite", "zcbed run", 2.2, run, run),
    Figure("debug-suite", "zcbed run --profile debug", 25, debug_suite, build_debug_kernel),
]
