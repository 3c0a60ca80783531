"""`zcbed explore`."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from zcbed.cli.main import main
from zcbed.resources import data_path


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "soon", "1e9"])
def test_bad_duration(minutes, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explore", f"--minutes={minutes}"])
    assert "is not above 0" in capsys.readouterr().err


def test_a_sound_kernel_passes(capsys):
    assert main(["explore", "--topology", "veth", "--minutes", "0.02", "--seed", "1"]) == 0
    assert "no failure in" in capsys.readouterr().out
    assert not list(Path().glob("test_*.py"))


@pytest.mark.slow
def test_a_seeded_fault_shrinks_to_a_test_that_fails_again(capsys):
    faults = data_path("vm/patches/faults/0001-seeded-faults.patch")
    kernel = [
        "--kernel=debian-source:6.12",
        f"--patch={faults}",
        "--append=zcbed_fault=udp-append-leaks-reference",
    ]
    assert main(["explore", *kernel, "--topology=virtio", "--minutes=3", "--seed=1"]) == 1
    output = capsys.readouterr().out
    assert 1 <= output.count("walk.") <= 8
    repeat = shlex.split(output.rpartition("repeat: ")[2])
    assert subprocess.run([sys.executable, "-m", *repeat]).returncode == 1
