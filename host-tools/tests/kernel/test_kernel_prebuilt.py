import bz2
import gzip
import lzma
import os

import pytest
import zstandard
from fake_kernels import RELEASE, bzimage, kernel, snapshot, source_files, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError

CONFIG = 'CONFIG_TUN=m\n# CONFIG_TLS is not set\nCONFIG_NAME="x"\n'
OPTIONS = {"TUN": "m", "NAME": "x"}
LIB = f"lib/modules/{RELEASE}"


@pytest.mark.parametrize("by_directory", [False, True])
@pytest.mark.parametrize(
    ("image", "config", "module"),
    [
        (f"boot/vmlinuz-{RELEASE}", f"boot/config-{RELEASE}", f"{LIB}/kernel/a-b.ko"),
        (f"boot/vmlinuz-{RELEASE}", f"boot/config-{RELEASE}", f"usr/{LIB}/kernel/a-b.ko.xz"),
        (f"usr/{LIB}/vmlinuz", f"usr/{LIB}/config", f"usr/{LIB}/kernel/a-b.ko.zst"),
        (f"usr/{LIB}/vmlinuz", f"boot/config-{RELEASE}", f"usr/{LIB}/kernel/a_b.ko.gz"),
        (f"boot/Image-{RELEASE}", f"boot/config-{RELEASE}", f"{LIB}/kernel/a-b.ko"),
        ("bzImage", "config", "modules/a-b.ko"),
        ("bzImage", f"config-{RELEASE}", f"{LIB}/a-b.ko"),
    ],
)
def test_modules_and_config_are_found_beside(tmp_path, image, config, module, by_directory):
    root = write(tmp_path / "k", {image: bzimage(), config: CONFIG, module: ""})
    write(root, {"lib/modules/5.4.0/other.ko": ""})
    found = kernel(root if by_directory else root / image)
    assert (found.image, found.release, found.arch) == (root / image, RELEASE, "x86_64")
    assert (found.config, found.modules) == (OPTIONS, {"a_b": root / module})


@pytest.mark.parametrize(
    "compress", [gzip.compress, lzma.compress, bz2.compress, zstandard.compress]
)
def test_embedded_config(tmp_path, compress):
    write(tmp_path, {"image": bzimage(config=CONFIG, compress=compress)})
    assert kernel(tmp_path / "image").config == OPTIONS


def test_unknown_config_is_not_an_empty_one(tmp_path):
    assert kernel(write(tmp_path, {"bzImage": bzimage()})).config is None


@pytest.mark.parametrize(
    ("banner", "config", "version"),
    [
        ("6.1.0-59-amd64 (a@b) #1 SMP Debian 6.1.195-1 (date)", None, (6, 1, 195)),
        ("7.3-amd64 (a@b) #1 SMP Debian 7.3~rc7-1~exp1 (date)", None, (7, 3, 0)),
        ("6.8.0-31-generic #1", 'CONFIG_VERSION_SIGNATURE="Ubuntu 6.8.0-31 6.8.1"', (6, 8, 1)),
        ("6.6.0-vendor #1", "# Linux/x86 6.6.30 Kernel Configuration", (6, 6, 30)),
        ("6.13.0-rc1+ #1", None, (6, 13, 0)),
    ],
)
def test_upstream_version(tmp_path, banner, config, version):
    assert kernel(write(tmp_path, {"bzImage": bzimage(banner, config)})).version == version


@pytest.mark.parametrize("suffix", [".o", ".ko"])
def test_named_build_directory_wins_and_is_only_read(tmp_path, monkeypatch, suffix):
    for name in "ab":
        files = {
            "arch/x86/boot/bzImage": bzimage(f"6.12.0-{name} #1"),
            ".config": f"CONFIG_WHICH={name}\n",
            "modules.order": f"net/sch_plug{suffix}\n",
            "net/sch_plug.ko": name,
            "net/left_over.ko": "",
        }
        write(tmp_path / "builds" / name, files)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KBUILD_OUTPUT", "builds/b")
    before = snapshot(tmp_path / "builds")
    found = kernel("builds/a")
    assert (found.release, found.config) == ("6.12.0-a", {"WHICH": "a"})
    assert found.modules == {"sch_plug": tmp_path / "builds/a/net/sch_plug.ko"}
    assert snapshot(tmp_path / "builds") == before


def test_fingerprint_follows_a_module(tmp_path):
    root = write(tmp_path / "k", {"bzImage": bzimage(), "modules/a.ko": "1"})
    first = kernel(root).fingerprint
    assert kernel(root).fingerprint == first
    write(root, {"modules/a.ko": "22"})
    assert kernel(root).fingerprint != first


def test_build_older_than_its_source_is_pointed_out(tmp_path):
    root = write(tmp_path / "k", {**source_files(), "arch/x86/boot/bzImage": bzimage()})
    said = []
    kernel(root, said=said)
    assert said == []
    os.utime(root / "net/core.c", (2**33, 2**33))
    kernel(root, said=said)
    assert "net/core.c is newer" in said[0]


@pytest.mark.parametrize(
    ("files", "spec", "message"),
    [
        ({}, "nowhere", "no such kernel"),
        ({}, "", "is empty"),
        ({}, ".", "neither a kernel image nor"),
        ({"f": ""}, "f", "not a kernel image"),
        ({"f": "text\n" * 999}, "f", "not a kernel image"),
        ({"f": b"\x7fELF"}, "f", "name the build's bzImage"),
        ({"f": bzimage()[:-40]}, "f", "truncated"),
        ({"boot/vmlinuz-1": "", "boot/vmlinuz-2": ""}, ".", "several kernels"),
        ({}, "debian:6.13", "unknown Debian series '6.13'"),
        ({}, "debian-source:lastest", "did you mean 'latest'"),
        ({}, "debain:6.12", "did you mean 'debian'"),
    ],
)
def test_bad_spec(tmp_path, monkeypatch, files, spec, message):
    monkeypatch.chdir(write(tmp_path, files))
    with pytest.raises(ZcbedError, match=message):
        kernel(spec)


def test_a_binary_kernel_cannot_be_patched():
    with pytest.raises(ZcbedError, match=r"--patch needs a source.*debian-source:6\.1$"):
        kernel("debian:6.1", "x.patch")


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(at=st.integers(0x1F0, 1400), noise=st.binary(min_size=1, max_size=8))
def test_damaged_image_is_read_or_refused(tmp_path, at, noise):
    image = bytearray(bzimage(config=CONFIG))
    image[at : at + len(noise)] = noise
    path = write(tmp_path, {"image": bytes(image)}) / "image"
    try:
        assert kernel(path).config in (OPTIONS, None)
    except ZcbedError as error:
        assert str(path) in str(error)
