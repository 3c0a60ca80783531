"""`zcbed audit` as a user runs it."""

import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from audited import SINK, build
from commands import CHECKOUT, outcomes, refusal, results, zcbed

from zcbed.net.capture import read_pcap
from zcbed.tools import run_tool

EXAMPLE = CHECKOUT / "examples/sender.c"


def test_the_example_fails_and_the_reports_keep_its_arguments_as_text(tmp_path):
    run_tool(["gcc", "-g", "-O2", "-o", "<b>& sender", EXAMPLE])
    script = ("sh", "-c", 'exec "$0" "$1" "$2"', "./<b>& sender", *SINK, "\x1b[2J\udcff<script>")
    done = zcbed("audit", "--out", "out", "--", *script)
    assert done.returncode == 1 and "\x1b" not in done.stdout
    assert "note: of 4 sends, 4 zerocopy and 0 copied" in done.stdout

    held = results("out")["sh[virtio-held]"]
    [finding] = held.findings
    lines = [line.strip() for line in EXAMPLE.read_text().splitlines()]
    line = lines.index("send_record(fd, record, sizeof(record));") + 1
    assert finding.place.endswith(f"main (sender.c:{line})")
    assert "given to the send:  '1 is the" in finding.evidence
    assert "reached the wire:   '4 is the" in finding.evidence
    assert b"".join(read_pcap(Path("out", held.pcap).read_bytes())).count(b"4 is the") == 4
    assert len(ET.parse("out/junit.xml").findall(".//failure")) == len(results("out")) == 6
    assert "2J\\udcff<script>" not in Path("out/report.html").read_text()


@pytest.mark.slow
def test_the_mended_example_passes():
    run_tool(["gcc", "-DFIXED", "-o", "sender", EXAMPLE])
    assert zcbed("audit", "--out", "out", "--", "./sender", *SINK).returncode == 0
    assert set(outcomes("out").values()) == {"pass"}


@pytest.mark.slow
def test_a_crash_is_reported_with_its_output_as_text(tmp_path):
    done = zcbed("audit", "--out", "out", build(tmp_path, "mishaps"), *SINK, "crash", "]]>&")
    assert done.returncode == 2 and r"<b>]]>&</b>\x1b[2J\xff" in done.stdout
    assert "<b>]]>&</b>" in ET.parse("out/junit.xml").find(".//error").text


@pytest.mark.slow
def test_a_program_without_a_zerocopy_send_is_refused():
    assert "made no zerocopy send" in refusal("audit", "--", "true")


def for_machine(number):
    content = bytearray(Path(shutil.which("true")).read_bytes())
    content[18:20] = number.to_bytes(2, "little")
    return content


@pytest.mark.parametrize(
    ("content", "mode", "problem"),
    [
        (None, 0, "does not exist"),
        (b"#!/bin/sh\n", 0o644, "is not an executable file"),
        (b"int main;", 0o755, "neither an ELF program nor a script"),
        (for_machine(183), 0o755, "is for aarch64, and the kernel for x86_64"),
    ],
    ids=["missing", "not executable", "source", "foreign"],
)
def test_a_program_that_cannot_run_is_refused(content, mode, problem):
    if content:
        Path("program").write_bytes(content)
        Path("program").chmod(mode)
    assert problem in refusal("audit", "--", "./program")
