"""The real apt against a signed mirror in a directory."""

import gzip
import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from email.utils import formatdate

import pytest
from fake_kernels import RELEASE, bzimage, kernel, source_files, write

from zcbed.errors import ZcbedError
from zcbed.kernel import apt
from zcbed.kernel.inventory import entries

pytestmark = pytest.mark.usefixtures("mirror")


def run(*command):
    return subprocess.run(command, check=True, capture_output=True).stdout


@pytest.fixture(scope="module")
def gpg():
    # The agent's socket needs a short path.
    with tempfile.TemporaryDirectory() as home:
        command = ("gpg", "--homedir", home, "--batch", "--yes", "--passphrase", "")
        run(*command, "--quick-generate-key", "zcbed <zcbed@example.invalid>", "ed25519")
        yield command
        run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


def publish(root, gpg, suite, packages):
    index = b""
    for name, version, depends, files in packages:
        control = f"Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: z\n"
        control += f"Depends: {depends}\nDescription: z\n"
        contents = write(root / f"{name}_{version}", {"DEBIAN/control": control, **files})
        (contents / "DEBIAN").chmod(0o755)
        deb = root / f"{contents.name}.deb"
        run("dpkg-deb", "-Zgzip", "-b", contents, deb)
        checksum = hashlib.sha256(deb.read_bytes()).hexdigest()
        place = f"Filename: {deb.name}\nSize: {deb.stat().st_size}\nSHA256: {checksum}\n\n"
        index += (control + place).encode()
    name = "main/binary-amd64/Packages"
    indexes = {name: index, f"{name}.gz": gzip.compress(index)}
    release = f"Codename: {suite}\nDate: {formatdate(usegmt=True)}\nArchitectures: amd64\n"
    release += "Components: main\nSHA256:\n"
    for file, content in indexes.items():
        release += f" {hashlib.sha256(content).hexdigest()} {len(content)} {file}\n"
    dist = write(root / "dists" / suite, {**indexes, "Release": release})
    run(*gpg, "--clearsign", "-o", dist / "InRelease", dist / "Release")


def split_kernel(abi, version):
    lib = f"usr/lib/modules/{abi}"
    parts = f"dracut | initramfs-tools, linux-binary-{abi} (= {version}), linux-modules-{abi}"
    return [
        ("linux-image-amd64", version, f"linux-base-amd64, linux-image-{abi} (= {version})", {}),
        (f"linux-image-{abi}", version, parts, {}),
        (f"linux-binary-{abi}", version, "linux-base", {f"{lib}/vmlinuz": bzimage(f"{abi} #1")}),
        (f"linux-modules-{abi}", version, "kmod", {f"{lib}/kernel/tun.ko.xz": ""}),
    ]


@pytest.fixture
def mirror(tmp_path, monkeypatch, gpg):
    root = tmp_path / "mirror"
    publish(root, gpg, "sid", split_kernel("7.2.1-amd64", "7.2.1-1"))
    publish(root, gpg, "experimental", split_kernel("7.3-amd64", "7.3~rc7-1"))
    host = {
        "keyring.gpg": run(*gpg, "--export"),
        "etc/sources.list": f"deb copy:{root} bookworm main\n",
        "etc/apt.conf": f'APT::Update::Post-Invoke {{ "touch {tmp_path}/hook-ran"; }};\n',
        "apt.conf": f'Dir::Etc "{tmp_path}/etc"; Dir::State::Lists "{tmp_path}/etc";\n',
    }
    write(tmp_path, host)
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.delenv(apt.MIRROR_VARIABLE, raising=False)
    monkeypatch.setattr(apt, "KEYRING", tmp_path / "keyring.gpg")
    return root


def test_latest_is_fetched_once_without_the_hosts_hooks(tmp_path, mirror):
    found = kernel("debian:latest")
    assert (found.release, list(found.modules)) == ("7.3-amd64", ["tun"])
    assert not (tmp_path / "hook-ran").exists()
    shutil.rmtree(mirror)
    assert kernel("Debian:Latest") == found


def test_removing_the_entry_refreshes_it(mirror, gpg):
    kernel("debian:latest")
    publish(mirror, gpg, "sid", split_kernel("7.3.1-amd64", "7.3.1-1"))
    assert next(entry for entry in entries() if entry.name == "debian:latest").remove()
    assert kernel("debian:latest").release == "7.3.1-amd64"


def test_altered_index_is_refused(mirror):
    signed = mirror / "dists/sid/InRelease"
    signed.write_text(signed.read_text().replace("Components: main", "Components: main extra"))
    with pytest.raises(ZcbedError, match=r"BADSIG|has been manipulated"):  # gpgv, or sqv
        kernel("debian:latest")
    assert list(entries()) == []


def test_altered_package_is_refused(mirror):
    deb = mirror / "linux-binary-7.3-amd64_7.3~rc7-1.deb"
    deb.write_bytes(deb.read_bytes()[:-1] + b"?")
    # apt 3 loses the reason for a copy: source.
    with pytest.raises(ZcbedError, match=r"\.deb +(Hash Sum mismatch|Undetermined Error)"):
        kernel("debian:latest")


def test_host_without_a_debian_mirror_can_name_one(tmp_path, mirror, monkeypatch):
    write(tmp_path, {"etc/sources.list": f"deb copy:{mirror} noble main\n"})
    with pytest.raises(ZcbedError, match=apt.MIRROR_VARIABLE):
        kernel("debian:latest")
    monkeypatch.setenv(apt.MIRROR_VARIABLE, f"copy:{mirror}")
    assert kernel("debian:latest").release == "7.3-amd64"


def test_source_package_builds(tmp_path, mirror, gpg):
    files = write(tmp_path / "files", {**source_files(), ".gitignore": "/*\n"})
    with tarfile.open(tmp_path / "tarball", "w:xz") as tarball:
        tarball.add(files, "linux-source-6.12")
    contents = {"usr/src/linux-source-6.12.tar.xz": (tmp_path / "tarball").read_bytes()}
    meta = ("linux-source", "6.12.3-1", "linux-source-6.12 (= 6.12.3-1)", {})
    publish(mirror, gpg, "trixie", [meta, ("linux-source-6.12", "6.12.3-1", "xz-utils", contents)])
    assert kernel("debian-source:6.12").release == RELEASE
