"""Reading a matrix, and dealing its cells."""

from pathlib import Path

import pytest
from commands import CHECKOUT, refusal, zcbed
from hypothesis import given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.kernel.model import KernelRequest
from zcbed.matrix.file import Variant, load_matrix
from zcbed.matrix.plan import Cell, deal, parse_shard

LEAST = 'kernels = ["debian:6.1", "debian:6.12"]\ntopologies = ["virtio", "veth"]\n'


def load(text, name="matrix.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return load_matrix(Path(name))


def grid(matrix):
    return {variant.name: variant.topologies for variant in matrix.variants}


def test_a_file_as_people_type_it_is_the_same_matrix():
    typed = '\ufeff\r\nKernels = [" Debian:6.1", "DEBIAN:6.12", "debian:6.1"]\r\n\r\n'
    typed += 'TOPOLOGIES = ["Virtio ", "VETH", "veth"]\r\nversion = 1\r\n'
    assert load(typed).variants == load(LEAST).variants
    assert grid(load(LEAST)) == dict.fromkeys(["debian:6.1", "debian:6.12"], ("virtio", "veth"))


def test_axes_multiply_and_exclusions_subtract():
    matrix = load("""
        kernels = "debian-source:6.12"
        topologies = ["virtio", "none"]
        patches = ["", ["a.patch", "b.patch"]]
        profiles = ["default", "Debug"]
        architectures = ["amd64", "aarch64"]
        append = "quiet  a=1"
        exclude = [
            { architecture = "arm64", profile = "debug" },
            { architecture = "arm*", topology = "none" },
            { patch = "", profile = "debug" },
        ]
    """)
    assert grid(matrix) == {
        "debian-source:6.12 quiet a=1": ("virtio", "none"),
        "debian-source:6.12 arm64 quiet a=1": ("virtio",),
        "debian-source:6.12 +a.patch +b.patch quiet a=1": ("virtio", "none"),
        "debian-source:6.12 +a.patch +b.patch arm64 quiet a=1": ("virtio",),
        "debian-source:6.12 +a.patch +b.patch debug quiet a=1": ("virtio", "none"),
    }


def test_paths_are_relative_to_the_file_and_names_are_not(tmp_path):
    (tmp_path / "ci/linux").mkdir(parents=True)
    (tmp_path / "ci/fix.mbox").touch()
    text = 'kernels = [{spec = "linux@main", patches = "fix.mbox"}]\ntopologies = "veth"'
    (variant,) = load(text, "ci/matrix.toml").variants
    assert variant.name == "linux@main +fix.mbox"
    expected = KernelRequest(f"{tmp_path}/ci/linux@main", (f"{tmp_path}/ci/fix.mbox",))
    assert variant.request == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST.replace("kernels", "kernel"), "did you mean 'kernels'"),
        (LEAST + "[[exclude]]\ntopolgy = 'veth'", "did you mean 'topology'"),
        (LEAST.replace('"veth"', '"vteh"'), "did you mean 'veth'"),
        (LEAST + "profiles = ['debgu']", "did you mean 'debug'"),
        (LEAST + "architectures = ['arm46']", "did you mean 'arm64'"),
        (LEAST + "version = 2", "not version 2"),
        (LEAST + "[[exclude]]\nkernel = 'debian:5.10'", "exclude #1 matches no cell"),
        (LEAST + "[[exclude]]\nkernel = '*'", "leave the matrix empty"),
        (LEAST + f"append = {list(map(str, range(3000)))}", "more than the limit"),
        ("kernels = []\ntopologies = ['veth']", "kernels: the list is empty"),
        ("kernels = [6.10]\ntopologies = ['veth']", "in quotes"),
        ("kernels = [{spec='a', name='x'}, {spec='b', name='x'}]\ntopologies='veth'", "named 'x'"),
        ("", "kernels: Field required"),
    ],
)
def test_bad_matrix(text, message):
    with pytest.raises(ZcbedError, match=message):
        load(text)


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1", "-1/2", "a/b", "1/2/3", ""])
def test_bad_shard(text):
    with pytest.raises(ZcbedError, match="shard"):
        parse_shard(text)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 5), st.lists(st.integers(1, 1500), min_size=1, max_size=9), st.integers(1, 9))
def test_dealing_is_disjoint_complete_and_balanced(kernels, sizes, hands):
    variants = [Variant(str(n), KernelRequest(), "", ()) for n in range(kernels)]
    cells = [Cell(v, str(n), range(size)) for v in variants for n, size in enumerate(sizes)]
    dealt = deal(cells, hands)
    assert sorted(map(cells.index, (c for hand in dealt for c in hand))) == list(range(len(cells)))
    assert max(map(len, dealt)) - min(map(len, dealt)) <= 1
    loads = [sum(cell.weight for cell in hand) for hand in dealt]
    assert max(loads) - min(loads) <= max(cell.weight for cell in cells)


def test_list_shows_disjoint_shards_and_needs_no_kernel():
    load(LEAST.replace("debian:6.1", "no-such-kernel"))
    whole, first, second = (
        [line.split() for line in zcbed("matrix", "matrix.toml", "--list", *s).stdout.splitlines()]
        for s in ([], ["--shard", "1/2"], ["--shard", "2/2"])
    )
    assert len(whole) == 2 * len(first) == 4
    assert sorted(first + second) == sorted(whole)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shard", "1/5"], "more than the matrix has cells"),
        (["--jobs", "0"], "--jobs must be"),
        (["-k", "nothing_has_this_name"], "no test matches"),
        (["--baseline", "nowhere"], "cannot read nowhere"),
        (["--out", "matrix.toml"], "is a file"),
    ],
)
def test_bad_arguments(words, message):
    load(LEAST + "tests = 'paths/test_ids.py'")
    assert message in refusal("matrix", "matrix.toml", *words)


@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("examples/*.toml")), ids=lambda f: f.name)
def test_shipped_matrix_loads(file):
    assert len(load_matrix(file).variants) > 1
