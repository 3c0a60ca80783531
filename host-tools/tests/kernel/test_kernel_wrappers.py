"""The ways in which distributions wrap a kernel: around the image, and around its files."""

import bz2
import gzip
import lzma
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import zstandard
from fake_kernels import RELEASE, arm64_image, bzimage, kernel, uki, write, zboot
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.kernel.image import read_image

CONFIG = "CONFIG_TUN=m\n"
IMAGES = {"x86_64": bzimage(config=CONFIG), "aarch64": arm64_image(CONFIG)}
LIB = f"usr/lib/modules/{RELEASE}"


def uimage(image):
    return struct.pack(">I8xI48x", 0x27051956, len(image)) + image


def zstd_zboot(image):
    return zboot(image, zstandard.compress)


COMPRESSORS = [gzip.compress, lzma.compress, bz2.compress, zstandard.compress]
wrappers = st.lists(st.sampled_from([uki, zboot, zstd_zboot, uimage, *COMPRESSORS]), max_size=3)
quick = settings(
    derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck)
)


def wrapped(image, layers):
    for layer in layers:
        image = layer(image)
    return image


@quick
@given(arch=st.sampled_from(sorted(IMAGES)), layers=wrappers)
def test_image_comes_out_of_any_wrappers(arch, layers):
    Path("linux").write_bytes(wrapped(IMAGES[arch], layers))
    found = kernel("linux")
    assert (found.arch, found.release, found.config) == (arch, RELEASE, {"TUN": "m"})
    assert read_image(found.image).bootable == IMAGES[arch]


@quick
@given(layers=wrappers, end=st.integers(0, 3000))
def test_image_that_is_cut_short_is_whole_or_refused(layers, end):
    Path("linux").write_bytes(wrapped(IMAGES["aarch64"], [gzip.compress, *layers])[:end])
    try:
        assert read_image(Path("linux")).bootable == IMAGES["aarch64"]
    except ZcbedError as error:
        assert str(error).startswith("linux is ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (uki(b""), "not a kernel image"),
        (gzip.compress(b"070701 an initramfs"), "not a kernel image"),
        (uki(zboot(IMAGES["aarch64"]))[:2100], "truncated"),
        (IMAGES["aarch64"][:62], "truncated"),
    ],
    ids=["stub", "initramfs", "half a UKI", "half an Image"],
)
def test_wrapper_without_a_kernel(content, message):
    Path("linux").write_bytes(content)
    with pytest.raises(ZcbedError, match=message):
        kernel("linux")


@pytest.mark.parametrize(
    "image", ["boot/efi/EFI/Linux/a.efi", "efi/EFI/Linux/a.efi", f"boot/0123/{RELEASE}/linux"]
)
def test_image_on_a_boot_partition_finds_its_modules(tmp_path, image):
    write(tmp_path, {image: uki(bzimage()), f"{LIB}/tun.ko": ""})
    assert kernel(image).modules == {"tun": tmp_path / LIB / "tun.ko"}


def test_other_image_of_a_build_has_that_builds_modules(tmp_path):
    image = "arch/arm64/boot/vmlinuz.efi"
    write(tmp_path, {image: zboot(arm64_image()), "modules.order": "tun.o\n", "tun.ko": ""})
    assert kernel(image).modules == {"tun": tmp_path / "tun.ko"}


def make_package(name, files):
    root = write(Path("contents", name), files)
    if name.endswith(".deb"):
        control = "Package: zz\nVersion: 1\nArchitecture: all\nMaintainer: z\nDescription: z\n"
        write(root, {"DEBIAN/control": control})
        (root / "DEBIAN").chmod(0o755)
        subprocess.run(["dpkg-deb", "-Zgzip", "-b", root, name], check=True, capture_output=True)
    elif name.endswith(".rpm"):
        cpio = subprocess.check_output(["bsdtar", "-czf-", "--format=newc", "-C", root, "."])
        lead, header = b"\xed\xab\xee\xdb\3".ljust(96, b"\0"), b"\x8e\xad\xe8\1".ljust(16, b"\0")
        Path(name).write_bytes(lead + header * 2 + cpio)
    else:
        subprocess.run(["bsdtar", "-caf", name, "-C", root, "."], check=True)


@pytest.mark.parametrize(
    ("pattern", "image", "modules", "stranger"),
    [
        ("linux-{}-7.3-amd64_7.3-1_amd64.deb", "binary", "modules", "headers"),
        ("linux-{}-6.8.0-31-generic_1_amd64.deb", "image-unsigned", "modules-extra", "image"),
        ("kernel-{}-6.11.4-301.fc41.x86_64.rpm", "core", "modules-extra", "debug-modules"),
        ("kernel-{}-6.4.0-1.x86_64.rpm", "default", "default-extra", "rt-extra"),
    ],
)
def test_split_package_takes_its_own_parts_once(pattern, image, modules, stranger):
    make_package(pattern.format(image), {f"{LIB}/vmlinuz": IMAGES["x86_64"]})
    make_package(pattern.format(stranger), {f"{LIB}/stranger.ko": ""})
    assert not kernel(pattern.format(image)).modules
    make_package(pattern.format(modules), {f"{LIB}/kernel/tun.ko.xz": "tun"})
    said = []
    found = kernel(pattern.format(image), said=said)
    assert {name: file.read_text() for name, file in found.modules.items()} == {"tun": "tun"}
    assert (kernel(pattern.format(image), said=said), len(said)) == (found, 1)


@pytest.mark.parametrize(
    ("name", "top"),
    [("linux-6.12.arch1-1-x86_64.pkg.tar.zst", ""), ("k.tgz", "kernel/"), ("k.deb", "")],
)
def test_package_needs_no_dpkg(tmp_path, monkeypatch, name, top):
    make_package(name, {f"{top}{LIB}/vmlinuz": IMAGES["x86_64"], f"{top}{LIB}/tun.ko": ""})
    Path("bin").mkdir()
    Path("bin/bsdtar").symlink_to(shutil.which("bsdtar"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert list(kernel(name).modules) == ["tun"]


@pytest.mark.parametrize("name", ["hello.deb", "hello.rpm", "hello.tar.xz"])
def test_bad_packages_leave_nothing_cached(cache, name):
    make_package(name, {"usr/bin/hello": "hi"})
    with pytest.raises(ZcbedError, match="holds no kernel image"):
        kernel(name)
    Path(name).write_bytes(Path(name).read_bytes()[:170])
    with pytest.raises(ZcbedError, match="cannot unpack"):
        kernel(name)
    assert not [path for path in cache.glob("packages/*") if path.is_dir()]
