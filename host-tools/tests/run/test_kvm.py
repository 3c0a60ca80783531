"""zcbed itself inside an emulated guest that has kvm_amd, so that any host can test its KVM."""

import json

import pytest
from commands import BIN, ONE_TEST, zcbed

from zcbed.resources import cache_dir

pytestmark = pytest.mark.slow

SCRIPT = """
cache=$1; shift
modprobe -a kvm_amd tun bridge overlay
mkdir $TMPDIR/upper $TMPDIR/work
mount -t overlay -o "lowerdir=$cache,upperdir=$TMPDIR/upper,workdir=$TMPDIR/work" cache "$cache"
XDG_CACHE_HOME=$(dirname "$cache") "$@" --out $TMPDIR/out >&2
cat $TMPDIR/out/results.json
"""
TESTS = ("paths/test_copied_flag.py", "paths/test_ids.py", "contract/test_wakeups.py")


def test_kvm_is_chosen_where_it_works():
    assert zcbed("run", ONE_TEST).returncode == 0  # Staging a root takes minutes in a guest.
    outer = ("--accel", "tcg", "--append", "mem=2G", "--topology", "loopback")
    inner = (BIN / "zcbed", "run", "--topology", "virtio", *TESTS)
    done = zcbed("shell", *outer, "--", "sh", "-ec", SCRIPT, "sh", cache_dir(""), *inner)
    assert done.returncode == 0
    run = json.loads(done.stdout)
    assert run["machine"]["accel"] == "kvm" and "taps" in run["machine"]["network"]
    assert {test["outcome"] for test in run["tests"]} == {"pass"}
