import dataclasses
import os
import shlex
import shutil

import pytest
from commands import ONE_TEST, refusal, results, with_stand_in, zcbed

from zcbed.errors import MissingFeature
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.resolve import resolve
from zcbed.machine.hold_plugin import plugin_library

REAL_RACE = "races/test_socket_races.py::test_racing_sends_get_an_id_each[mirror-udp-ipv4-send-failed_send]"  # fmt: skip # noqa: E501


def test_a_real_race_is_named_and_its_command_replays_just_that(tmp_path):
    found = zcbed("race", "--strict", "--function=__ip_append_data", "--out", tmp_path, REAL_RACE)
    [result] = results(tmp_path).values()
    first = result.findings[0]
    assert found.returncode == 1 and result.reach.reached == ["__ip_append_data"]
    assert f"held a CPU at {result.reach.points} points" in found.stdout
    assert "failed_send and send at once" in first.message and "+0x" not in first.message
    assert "send ran while failed_send was held" in first.interleaving
    assert "__ip_append_data" in first.interleaving

    replay = shlex.split(first.interleaving.partition("replay: zcbed")[2])
    assert zcbed(*replay, "--out", tmp_path).returncode == 0  # It is a known fault.
    [again] = results(tmp_path).values()
    assert again.reach.points == 1
    there = [f.fingerprint for f in result.findings if f.interleaving == first.interleaving]
    assert [finding.fingerprint for finding in again.findings] == there


@pytest.mark.parametrize(
    ("function", "line"),
    [
        pytest.param("skb_zcopy_clear", "inlined into its callers", marks=pytest.mark.slow),
        ("tcp_sendmsg_locked", "not reached (1): tcp_sendmsg_locked"),
    ],
)
def test_a_run_that_holds_no_point_is_no_pass(function, line):
    done = zcbed("race", "--function", function, REAL_RACE)
    assert done.returncode == 2 and line in done.stdout


def test_a_qemu_without_plugins_is_named(tmp_path):
    refuse = 'case "$*" in *-plugin*) echo "-plugin: invalid option"; exit 1; esac'
    script = f'{refuse}\nexec {shutil.which("qemu-system-x86_64")} "$@"'
    environment = with_stand_in(tmp_path, "qemu-system-x86_64", script)
    done = zcbed("race", "-k", "flood", env=environment)
    assert done.returncode == 2
    assert "holding a CPU needs a QEMU with TCG plugins: -plugin: invalid option" in done.stdout


@pytest.mark.parametrize("option", ["SMP", "KALLSYMS"])
def test_an_option_that_the_hold_needs_is_named(option):
    kernel = resolve(KernelRequest(), print)
    config = {name: value for name, value in kernel.config.items() if name != option}
    with pytest.raises(MissingFeature, match=f"the kernel lacks CONFIG_{option}"):
        plugin_library(dataclasses.replace(kernel, config=config))


@pytest.mark.slow
def test_a_kernel_that_starts_one_cpu_has_no_verdict():
    done = zcbed("race", "--append=nosmp", REAL_RACE)
    assert done.returncode == 2 and "brought up only one of two CPUs" in done.stdout


@pytest.mark.slow
def test_a_host_with_one_cpu_is_named_and_finds_the_race():
    def keep_one_cpu():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    done = zcbed("race", "--strict", REAL_RACE, preexec_fn=keep_one_cpu)
    assert done.returncode == 1 and "the host has one CPU" in done.stdout


@pytest.mark.parametrize("point", ["", "send", "send:f+12:1", "send:f+0x1:0"])
def test_a_malformed_point_is_refused(point):
    assert "--at takes OPERATION:SYMBOL+0xOFFSET:VISIT" in refusal("race", "--at", point)


def test_race_runs_the_slow_races_and_run_only_the_few_others():
    raced = set(zcbed("race", "--list").stdout.split())
    default = set(zcbed("run", "--list", "races").stdout.split())
    every = set(zcbed("run", "--list", "--slow", "races").stdout.split())
    assert default < every <= raced and ONE_TEST not in raced
