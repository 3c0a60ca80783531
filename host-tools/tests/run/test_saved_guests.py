"""A restored guest stands in for a boot, and nothing about it can change a verdict."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from commands import outcomes, zcbed

from zcbed import resources
from zcbed.guest.boot import Boot, MachineSpec
from zcbed.guest.patience import Patience
from zcbed.kernel import inventory
from zcbed.machine import snapshot
from zcbed.machine.fabric import NicModel
from zcbed.machine.qemu import Qemu

SPEC = MachineSpec("tcg", restorable=True)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The directory of this test's own saved guests. All else stays in the shared cache."""
    shared, own = resources.cache_dir, tmp_path / "guests"
    own.mkdir()

    def cache_dir(section):
        return {"guests": own, "": tmp_path}.get(section) or shared(section)

    for module in (resources, snapshot, inventory):
        monkeypatch.setattr(module, "cache_dir", cache_dir)
    return own


def started(kernel, spec=SPEC, log=None):
    return contextlib.closing(Boot(kernel, spec, Patience(), log).finish())


def boot_log(kernel, spec=SPEC):
    """Its timestamps tell one boot from any other."""
    with started(kernel, spec) as guest:
        return guest.run("dmesg").partition("Run /init")[0]


def flip_a_bit(file):
    with file.open("r+b") as stream:
        stream.seek(middle := file.stat().st_size // 2)
        byte = stream.read(1)[0]
        stream.seek(middle)
        stream.write(bytes([byte ^ 1]))


def test_restored_guest_has_the_boots_logs_and_nothing_of_its_use(debian, saved, tmp_path):
    with started(debian, log=tmp_path / "booted.log") as guest:
        guest.write("/tmp/used", "")
        log = guest.run("dmesg").partition("Run /init")[0]
    earliest = int(time.time())
    with started(debian, log=tmp_path / "restored.log") as guest:
        assert guest.run("dmesg").startswith(log)
        assert not guest.exists("/tmp/used")
        assert int(guest.run("date", "+%s")) >= earliest
        guest.require("DUMMY")
    booted, restored = ((tmp_path / f"{name}.log").read_text() for name in ("booted", "restored"))
    assert "Linux version" in restored
    assert restored.splitlines()[:10] == booted.splitlines()[:10]

    others = [
        replace(SPEC, restorable=False),
        replace(SPEC, boot_arguments=("quiet",)),
        replace(SPEC, nics=(NicModel(),)),
        replace(SPEC, cpus=2),
        replace(SPEC, memory_mib=600),
        replace(SPEC, qemu_arguments=("-no-hpet",)),
    ]
    for other in others:
        boot = Boot(debian, other, Patience(), None)
        boot.abandon()
        assert not boot.restoring, other

    (entry,) = saved.glob("*-v1")
    flip_a_bit(entry / "state")
    again = boot_log(debian)
    assert again != log
    assert boot_log(debian) == again


def rubbish_with_its_checksum(entry):
    (entry / "state").write_bytes(b"from another QEMU")
    (entry / "checksum").write_text(snapshot._checksum(entry))


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: os.truncate(entry / "state", 1 << 20),
        lambda entry: (entry / "state").unlink(),
        lambda entry: (entry / "console").unlink(),
        lambda entry: (entry / "console").write_text("BUG: never printed"),
        lambda entry: flip_a_bit(entry / "greeting"),
        lambda entry: (entry / "checksum").write_bytes(b"\xff"),
        rubbish_with_its_checksum,
    ],
)
def test_damaged_guest_is_booted_and_saved_again(debian, saved, damage):
    first = boot_log(debian)
    damage(*saved.glob("*-v1"))
    second = boot_log(debian)
    assert second != first
    assert boot_log(debian) == second


@pytest.mark.slow
def test_two_runs_may_save_the_same_guest_at_once(debian, saved):
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(boot_log, [debian] * 2))
    assert boot_log(debian) in logs


@pytest.mark.slow
def test_guest_goes_on_when_the_disk_is_full(debian, saved, monkeypatch):
    def save_to_full_disk(qemu, _, save=Qemu.save):
        with open("/dev/full", "wb", buffering=0) as full:
            save(qemu, full)

    monkeypatch.setattr(Qemu, "save", save_to_full_disk)
    assert "Linux version" in boot_log(debian)
    assert not any(map(os.path.isdir, saved.iterdir()))


@pytest.mark.slow
def test_boot_that_reports_a_bug_is_not_saved(debian, saved):
    with started(debian, replace(SPEC, boot_arguments=("rcutree.rcu_fanout_leaf=1",))) as guest:
        assert "rcu_init_geometry" in guest.boot_complaint
    assert not any(map(os.path.isdir, saved.iterdir()))


def test_only_the_last_used_are_kept(saved):
    for age in range(5):
        (saved / f"{age}-v1").mkdir()
        os.utime(saved / f"{age}-v1", (0, 100 - age))
    inventory.keep_newest("guests", 2)
    assert sorted(path.name for path in saved.glob("*-v1")) == ["0-v1", "1-v1"]


@pytest.mark.slow
@pytest.mark.parametrize("series", ["5.10", "6.1", "6.12", "latest"])
def test_restored_and_booted_guests_agree(series):
    run = ("run", "--kernel", f"debian:{series}", "--topology=virtio", "--topology=none")
    selection = ("paths", "device", "vhost/test_vhost_choice.py")
    assert zcbed(*run, *selection, "--fresh-boot", "--out=booted").returncode == 0
    for _ in ("saved", "restored"):
        assert zcbed(*run, *selection, "--out=restored").returncode == 0
        assert outcomes("restored") == outcomes("booted")
