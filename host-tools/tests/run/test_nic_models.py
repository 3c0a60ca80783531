"""The NIC model that a topology names, and the QEMU or kernel that lacks it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from commands import refusal, results, with_stand_in, zcbed

from zcbed.errors import ZcbedError
from zcbed.machine.fabric import NicModel
from zcbed.net.nic import lack_of_nic
from zcbed.net.topology import load_topology


def write_topology(nic):
    expect = '[[expect]]\nresult = "zerocopy"\nreason = "x"\n'
    Path("mine.toml").write_text(f'description = "x"\n[nic]\n{nic}\n{expect}')


def topology(nic):
    write_topology(nic)
    return load_topology("mine.toml")


def test_file_without_a_model_has_the_nic_that_it_always_had():
    stored = topology("queues = 2\ntx_ring = 64\nnapi_tx = false\noptions.packed = true")
    assert stored.file.nic.hardware == NicModel((("packed", "on"),), 2)
    assert stored.file.nic.hardware.chip.qemu_device == "virtio-net-pci"


@pytest.mark.parametrize(
    ("typed", "model"),
    [("E1000E", "e1000e"), ("virtio_net", "virtio-net"), ("virtio-net-pci", "virtio-net")],
)
def test_model_is_named_as_its_driver_or_qemu_does(typed, model):
    assert topology(f'model = "{typed}"').file.nic.model == model


@pytest.mark.parametrize(
    ("nic", "message"),
    [
        ('model = "e1000e"\nqueues = 2', "e1000e has only one queue"),
        ('model = "igb"\nnapi_tx = false', "a parameter of virtio-net, not of igb"),
        ('model = "e1000e"\noptions.packed = true', "unknown NIC option 'packed'"),
    ],
)
def test_setting_of_another_model_is_refused(debian, nic, message):
    with pytest.raises(ZcbedError, match=f"mine.toml: .*{message}"):
        lack_of_nic(debian, topology(nic))


def test_unknown_model_is_refused_with_the_valid_names():
    write_topology('model = "e2000"')
    message = refusal("run", "--topology", "mine.toml")
    assert "'e2000'; choose from virtio-net, e1000, e1000e, igb, rtl8139" in message


def test_model_that_this_qemu_lacks_is_a_skip_that_names_it(tmp_path, debian):
    qemu = "qemu-system-x86_64"
    script = f'[ "$2" = e1000e,help ] || exec {shutil.which(qemu)} "$@"'
    environment = with_stand_in(tmp_path / "bin", qemu, script)
    words = ("--topology", "e1000e", "--out", "out", "device/test_ring_resets.py")
    zcbed("run", "--jobs", "1", *words, env=environment)
    skipped = results("out")
    assert {(result.outcome, result.message) for result in skipped.values()} == {
        ("skip", "this QEMU lacks the NIC model e1000e")
    }
    assert "test_reset_frees_a_full_ring[e1000e-closed]" in skipped, "naming it selects them all"


def test_kernel_without_the_driver_is_a_skip_that_names_its_option(debian):
    config = {name: value for name, value in debian.config.items() if name != "8139CP"}
    assert lack_of_nic(debian, load_topology("rtl8139")) is None
    assert "CONFIG_8139CP" in str(
        lack_of_nic(replace(debian, config=config), load_topology("rtl8139"))
    )
