import base64
import quopri

import pytest
from fake_kernels import CORE, commit, diff, git, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.kernel import shipped
from zcbed.kernel.apply import added_lines, apply_patches
from zcbed.kernel.patches import read_series
from zcbed.kernel.source import local_tree

SIGNATURE = "-- \n2.39.5\n\n"
ENCODINGS = {
    "8bit": lambda body: body,
    "quoted-printable": quopri.encodestring,
    "base64": base64.encodebytes,
}


def mail(subject, body, encoding="8bit", headers=""):
    head = (
        "From zcbed@example.invalid Thu Jan  1 00:00:00 1970\n"
        f"From: zcbed <zcbed@example.invalid>\nSubject: {subject}\n{headers}"
        f"Content-Transfer-Encoding: {encoding}\n\n"
    )
    return head.encode() + ENCODINGS[encoding](f"Why.\n---\n{body}{SIGNATURE}".encode()) + b"\n"


def step(number):
    """Applies only after the step before it."""
    return diff(f"/* é={number - 1} */" if number > 1 else "int line20 = 20;", f"/* é={number} */")


@pytest.fixture
def source(tree):
    return local_tree(tree, None, print)


@pytest.fixture
def patched(source, tmp_path):
    def apply(content, path="net/core.c"):
        write(tmp_path, {"input": content})
        tree = apply_patches(source.store, source.tree, read_series([str(tmp_path / "input")]))
        return source.store.read("cat-file", "blob", f"{tree}:{path}")

    return apply


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    order=st.permutations(range(6)),
    encoding=st.sampled_from(sorted(ENCODINGS)),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    start=st.sampled_from([b"", b"\xef\xbb\xbf", b"\n\n"]),
)
def test_a_thread_saved_in_any_way_gives_the_same_source(patched, order, encoding, newline, start):
    thread = [
        mail("[PATCH net v2 0/3] cover", diff(new="interdiff"), encoding),
        *(mail(f"[PATCH net v2 {n}/3] step\n {n}", step(n), encoding) for n in (1, 2, 2, 3)),
        mail("Re: [PATCH net v2 1/3] step 1", diff(new="suggestion"), encoding),
    ]
    mbox = start + b"".join(thread[index] for index in order).replace(b"\n", newline)
    assert patched(mbox) == CORE.replace("int line20 = 20;", "/* é=3 */")


@pytest.mark.parametrize(
    "content",
    [
        diff(),
        diff().rstrip("\n"),
        diff().replace("\n", "\r\n"),
        diff().replace(" a/", " ").replace(" b/", " "),
        diff().replace("a/net/core.c", "linux.orig/net/core.c\t2020-01-01 00:00:00"),
        "Try this:\n\n" + diff() + SIGNATURE,
        "SUBJECT: fix\n\nLike\n" + diff(new="quoted") + "---\n" + diff(),
        mail("[PATCH] fix", diff()).partition(b"\n")[2],
        mail("Re: [PATCH 2/3] does this help?", diff()),
        mail(
            "[PATCH] fix",
            diff().replace("\n ", "\n  "),
            headers="Content-Type: text/plain; format=flowed\n",
        ),
        "Subject: fix\nContent-Type: multipart/mixed; boundary=B\n\n--B\n\nAttached.\n--B\n"
        "Content-Type: application/octet-stream\nContent-Transfer-Encoding: base64\n\n"
        + base64.encodebytes(diff().replace("\n", "\r\n").encode()).decode()
        + "--B--\n",
    ],
    ids=lambda content: str(len(content)),
)
def test_forms_of_one_patch(patched, content):
    assert patched(content) == CORE.replace("int line20 = 20;", "int patched;")


def test_removing_a_line_of_two_dashes_hides_no_earlier_file(tmp_path):
    content = diff(old="--", path="Documentation/a.rst") + diff()
    (patch,) = read_series([str(write(tmp_path, {"input": content}) / "input")])
    assert patch.diff == content.encode()


def test_format_patch_output_gives_the_committed_tree(tree, source, tmp_path):
    (tree / "net/other.c").rename(tree / "net/moved file.c")
    (tree / "scripts/before-cc").chmod(0o755)
    commit(tree, "net: move a file")
    (tree / "net/sch-plug.c").unlink()
    commit(tree, "net: naïve additions", {"net/new/a.c": "int a;\nint b;", "net/blob": b"\0\1"})
    git(tree, "format-patch", "-2", "--cover-letter", "-o", tmp_path / "out")
    write(tmp_path / "out", {"notes.txt": "Not a patch.", "0001-old.patch~": diff()})
    series = read_series([str(tmp_path / "out")])
    assert [patch.title for patch in series] == ["net: move a file", "net: naïve additions"]
    result = apply_patches(source.store, source.tree, series)
    assert result == git(tree, "rev-parse", "HEAD^{tree}").strip()
    assert added_lines(source.store, source.tree, result)["net/new/a.c"] == (1, 2)


def test_order_of_separate_files(tmp_path):
    write(tmp_path, {f"{n}.eml": mail(f"[PATCH {n}/2] s{n}", step(n)) for n in (1, 2)})
    series = read_series([str(tmp_path / "2.eml"), str(tmp_path / "1.eml")])
    assert [patch.title for patch in series] == ["s1", "s2"]
    plain = write(tmp_path / "plain", {"10.diff": diff(), "9.DIFF": diff()})
    assert [patch.title for patch in read_series([str(plain)])] == ["9.DIFF", "10.diff"]


def test_shipped_series(tmp_path, monkeypatch):
    write(tmp_path, {"vm/patches/demo/1.patch": diff(), "vm/patches/demo/demo.config": ""})
    monkeypatch.setattr(shipped, "data_path", tmp_path.joinpath)
    (patch,) = read_series(["demo"])
    assert patch.fragments == (tmp_path / "vm/patches/demo/demo.config",)
    with pytest.raises(ZcbedError, match="did you mean 'demo'"):
        read_series(["dmeo"])


SECOND_HUNK = diff("absent", line=30).split("\n", 2)[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            mail("[PATCH] fix", diff() + SECOND_HUNK),
            r"'fix' \(.*input\) does not apply: net/core.c, hunk #2 \(@@ -29,3",
        ),
        (diff("old", "int line20 = 20;"), r"input is already applied: net/core.c, hunk #1"),
        (diff(path="net/absent.c"), "does not apply: net/absent.c: No such file"),
        (diff().rsplit("+", 1)[0], "damaged.*net/core.c, hunk #1"),
        (diff().replace("int patched", "int\npatched"), "damaged.*net/core.c, hunk #1"),
        ("", "holds no patch"),
        ("Dear all,\n", "holds no patch"),
        (mail("[PATCH 0/2] cover", ""), "holds no patch"),
        (mail("[PATCH 1/2] a", diff()) + mail("[PATCH 2/2] b", ""), "2/2 'b'.* is empty"),
        (mail("[PATCH 1/3] a", step(1)) + mail("[PATCH 3/3] c", step(3)), "lacks patch 2/3"),
        (mail("[PATCH] a", diff()) + mail("[PATCH v2] a", diff()), "mixes v1 and v2"),
        (diff(path="../outside.c"), "outside the tree: a/../outside.c"),
        ("--- /dev/null\n+++ /outside.c\n@@ -0,0 +1 @@\n+x\n", "outside the tree: /outside.c"),
        (diff().encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_patch(patched, content, message):
    with pytest.raises(ZcbedError, match=message):
        patched(content)


def test_endless_input_is_refused():
    with pytest.raises(ZcbedError, match="larger than 64 MiB"):
        read_series(["/dev/zero"])
