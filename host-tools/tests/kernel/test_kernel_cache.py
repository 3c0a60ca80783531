import argparse
import os

import pytest
from fake_kernels import RELEASE, diff, kernel, write

from zcbed.cli import cache as command
from zcbed.errors import ZcbedError


def run(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.execute(parser.parse_args(words)) == 0


def test_list_says_what_a_kernel_is(tree, tmp_path, capsys):
    kernel(tree, write(tmp_path, {"fix.diff": diff()}) / "fix.diff", said=[])
    run()
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("kernels/"))
    assert line.endswith(f"{RELEASE}, + fix.diff")


def test_prune_takes_the_idle_and_the_unfinished(cache):
    write(cache, {"roots/idle/f": "", "roots/used/f": "", "roots/used.partial/f": ""})
    os.utime(cache / "roots/idle", (0, 0))
    run("prune")
    assert [path.parent.name for path in cache.glob("roots/*/f")] == ["used"]


@pytest.mark.parametrize("section", ["kernels", "sources", "workspaces"])
def test_any_part_can_go(tree, cache, section):
    kernel(tree)
    (entry,) = (path for path in cache.glob(f"{section}/*") if path.is_dir())
    run("remove", f"{section}/{entry.name}")
    assert not entry.exists()
    write(tree, {"net/other.c": "int rebuilt;\n"})
    assert b"rebuilt" in kernel(tree).vmlinux.read_bytes()


def test_bad_arguments_remove_nothing(cache):
    write(cache, {"debian/6.1-amd64-v1/f": ""})
    with pytest.raises(ZcbedError, match=r"did you mean 'debian:6\.1'"):
        run("remove", "debian:6.1", "debian:6.2")
    with pytest.raises(ZcbedError, match="0 or more"):
        run("prune", "--older-than=-1")
    assert (cache / "debian/6.1-amd64-v1/f").exists()
