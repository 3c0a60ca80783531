"""Running zcbed and pytest as a user does."""

import os
import subprocess
import sys
from pathlib import Path

from zcbed.report.runset import load_run

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).resolve().parents[3]
ONE_TEST = (
    "guest-tests/paths/test_copied_flag.py::test_ee_code_follows_the_path[virtio-tcp-ipv4-one]"
)


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    return subprocess.Popen(list(map(str, words)), stdin=subprocess.DEVNULL, **pipes, **options)


def finish(process):
    stdout, stderr = process.communicate()
    print(stdout, stderr)  # For the report of a test that fails.
    assert "Traceback" not in stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def zcbed(*words, **options):
    return finish(start(BIN / "zcbed", *words, **options))


def refusal(*words, **options):
    """The one message with which zcbed refuses these arguments."""
    done = zcbed(*words, **options)
    assert done.returncode == 2
    assert done.stderr.startswith("zcbed: ") and done.stderr.count("zcbed: ") == 1
    assert not done.stdout.strip()
    return done.stderr


def results(directory):
    """By name and cell, without the file."""
    return {result.id.partition("::")[2]: result for result in load_run(Path(directory)).tests}


def outcomes(directory):
    return {name: result.outcome for name, result in results(directory).items()}


def with_stand_in(directory, program, script):
    """An environment in which `program` is this shell script."""
    directory.mkdir(exist_ok=True)
    (directory / program).write_text(f"#!/bin/sh\n{script}\n")
    (directory / program).chmod(0o755)
    return {**os.environ, "PATH": f"{directory}:{os.environ['PATH']}"}
