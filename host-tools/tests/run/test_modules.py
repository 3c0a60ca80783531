"""A kernel's modules reach the guest from wherever, and however, they are stored."""

import dataclasses
import gzip
import lzma
import shutil

import pytest
import zstandard
from commands import refusal, results, zcbed
from fake_kernels import write

from zcbed.errors import ZcbedError
from zcbed.machine.modules import stage_modules
from zcbed.machine.root import staged_root

COMPRESSORS = {
    ".ko": bytes,
    ".ko.gz": gzip.compress,
    ".ko.xz": lzma.compress,
    ".ko.zst": zstandard.compress,
}
HOLDING_TEST = "paths/test_holds.py::test_write_during_a_hold[virtio-udp-ipv4-one]"


@pytest.fixture(scope="module")
def modules(debian):
    return {file.stem: file.read_bytes() for file in staged_root(debian).glob("usr/lib/*/*/*.ko")}


def build_directory(directory, debian, modules):
    """Debian's kernel as `make` leaves one, with no modules_install."""
    files = {f"drivers/{name}.ko": content for name, content in modules.items()}
    config = debian.image.with_name(f"config-{debian.release}").read_text()
    image = {"arch/x86/boot/bzImage": debian.image.read_bytes()}
    return write(
        directory, {**files, **image, ".config": config, "modules.order": "\n".join(files)}
    )


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_module_is_staged_plain_or_refused_by_name(tmp_path, debian, modules, suffix):
    file = tmp_path / f"sch_plug{suffix}"
    kernel = dataclasses.replace(debian, modules={"sch_plug": file}, config=None)
    file.write_bytes(COMPRESSORS[suffix](modules["sch_plug"]))
    stage_modules(kernel, tmp_path / "root")
    (staged,) = tmp_path.glob("root/**/*.ko")
    assert staged.read_bytes() == modules["sch_plug"]

    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    kernel = dataclasses.replace(kernel, config=debian.config)
    with pytest.raises(ZcbedError, match="sch_plug"):
        stage_modules(kernel, tmp_path / "other")


def test_module_that_the_boot_needs_is_named(tmp_path, debian, modules):
    others = {name: content for name, content in modules.items() if name != "9pnet_virtio"}
    tree = build_directory(tmp_path / "build", debian, others)
    assert "the module 9pnet_virtio was not found" in refusal("run", "--kernel", tree, HOLDING_TEST)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_kernel_boots_with_modules_in_any_compression(
    tmp_path, monkeypatch, debian, modules, suffix
):
    directory = tmp_path / "kernel/lib/modules" / debian.release
    write(directory, {name + suffix: COMPRESSORS[suffix](data) for name, data in modules.items()})
    shutil.copytree(debian.image.parent, tmp_path / "kernel/boot")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert zcbed("run", "--kernel", "kernel", HOLDING_TEST).returncode == 0


@pytest.mark.slow
def test_build_directory_gives_its_modules_and_a_missing_one_is_no_skip(
    tmp_path, monkeypatch, debian, modules
):
    tree = build_directory(tmp_path / "builds/a", debian, modules)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KBUILD_OUTPUT", "builds/b")
    words = ("run", "--kernel", "builds/a", "--out", "out", HOLDING_TEST)
    done = zcbed(*words)
    assert done.returncode == 0
    assert f"{tree}/arch/x86/boot/bzImage" in done.stdout

    (tree / "drivers/sch_plug.ko").unlink()
    assert zcbed(*words).returncode == 2
    (result,) = results("out").values()
    assert result.outcome == "error"
    assert "the module sch_plug was not found" in result.message
