import base64
import gzip
import lzma
import quopri
import re
from pathlib import Path

import pytest
from fake_kernels import CORE, commit, diff, git, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.errors import ZcbedError
from zcbed.kernel import shipped
from zcbed.kernel.apply import added_lines, apply_patches
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.patches import read_series
from zcbed.kernel.series import series_steps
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


def taken(content, name="input"):
    """The titles of the patches in a file, or in a directory of these, and what was said."""
    files = content if isinstance(content, dict) else {"": content}
    write(Path(), {Path(name, file): text for file, text in files.items()})
    said = []
    return [patch.title for patch in read_series([name], said.append)], "\n".join(said)


def part(number, total=3, tags="PATCH ", title="s"):
    return mail(f"[{tags}{number}/{total}] {title}{int(number)}", step(int(number)))


@pytest.mark.parametrize(
    ("subject", "headers"),
    [
        *(
            (f"{mark}[PATCH] net: a", "")
            for mark in ("SV: ", "RE : ", "Re[2]: ", "Odp: Re: ", "[EXT] Antw: ", "答复\uff1a")
        ),
        ("=?utf-8?b?0J7RgtCyOg==?= [PATCH] net: a", ""),
        ("SV: net: a", ""),
        ("another idea (was: [PATCH] net: a)", "In-Reply-To: <1@a>\n"),
        ("[PATCH] net: a", "In-Reply-To: <1@a>\n"),
    ],
)
def test_reply_is_left_out_and_named(subject, headers):
    patch = mail("[PATCH] net: a", diff(), headers="Message-ID: <1@a>\n")
    reply = mail(subject, diff(new="suggestion"), headers=headers)
    maildir = {"cur/17.M1.host:2,S": reply, "new/18.M2.host": patch}
    for found, said in (taken(reply + patch), taken(maildir, "maildir")):
        assert found == ["net: a"]
        assert "leaving out the diff in the reply" in said


@pytest.mark.parametrize(
    ("content", "titles", "named"),
    [
        (part(2, 2, "net-next,v6,") + part("01", 2, "net-next,v6,"), "s1 s2", ""),
        (part(2, 2, "PATCH 5.10/5.15 ") + part(1, 2, "PATCH v5.10 "), "s1 s2", ""),
        (part(3, 2) + part(2, 2) + part(1, 2), "s1 s2 s3", ""),
        (part(2, 2) + mail("[PATCH] x", diff()) + part(1, 2), "s1 s2 x", ""),
        (
            part(1, 2) + part(2, 2) + part(2, 2, title="t") + part(1, 2, title="t"),
            "s1 s2 t1 t2",
            "",
        ),
        (part(1, 1) + part(1, 1) + b"_____\nThe list's footer\n", "s1", ""),
        (mail("[PATCH] x", diff()) * 2, "x", ""),
        (mail("[PATCH] x", step(1)) + mail("[PATCH] x", step(2)), "x x", ""),
        (mail("a: x", step(1)) + mail("b: a: x", step(2)), "a: x b: a: x", ""),
        (mail("[PATCH] x", step(1)) + mail("[PATCH] Re: y", step(2)), "x Re: y", ""),
        (
            mail("Fwd: [PATCH 2/2] b", step(2)) + mail("Fwd: [PATCH 1/2] a", step(1)),
            "Fwd: [PATCH 1/2] a Fwd: [PATCH 2/2] b",
            "",
        ),
        (re.sub(rb"(?m)^From .*", b"From ", part(2, 2) + part(1, 2)), "s1 s2", ""),
        (gzip.compress(part(2, 2) + part(1, 2)), "s1 s2", ""),
        (diff().encode() + mail("[PATCH] x", step(2)), "input x", ""),
        (part(2), "s2", "lacks patch 1/3"),
        (mail("[PATCH 0/1] why", diff()) + part(1, 1), "s1", "cover letter 'why'"),
        (diff() + "---\n" + step(2), "input", "above the line '---'"),
        ({"1.patch": diff(), "2.patch.xz": lzma.compress(b"\n" + part(1, 1))}, "1.patch s1", ""),
        ({"1.patch": diff(), "notes": diff(), "logo": b"\0"}, "1.patch", "input/notes"),
        ({"1.patch": part(1, 1), "1.patch~": part(1, 1, title="old")}, "s1", "1.patch~"),
        ({"series": part(1, 1)}, "s1", ""),
        (
            {
                "series": "\ufeffzeta.patch # first\r\n# off.patch\r\n\r\n net/alpha\r\n",
                "zeta.patch": part(3),
                "net/alpha": part(1),
                "off.patch": diff(),
            },
            "s3 s1",
            "off.patch, which series does not list",
        ),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_each_diff_is_taken_or_named(content, titles, named):
    found, said = taken(content)
    assert " ".join(found) == titles
    assert named in said and bool(said) == bool(named)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (part("01", "03", "PATCH v6,") + part("02", "03", "PATCH v6,"), "lacks patch 3/3"),
        (part(2) + part(3), "lacks patch 1/3"),
        (mail("[PATCH 0/3] cover", "") + part(1), "lacks patch 2/3"),
        (part(1) + part(3) + mail("[PATCH] x", diff()), "lacks patch 2/3"),
        ({"1.patch": part(1)}, "lacks patch 2/3"),
        (mail("[PATCH] a", diff()) + mail("Re: [PATCH v2] a", step(1)), "mixes v1 and v2"),
        (part(1, 1) + mail("[PATCH 1/1] s1", diff()), "twice, with different diffs"),
        (part(1, 2) + part(1, 2, title="t") + part(2, 2), "mixes two series"),
        (mail("Re: a", diff()) + mail("Re: a", step(1)), "only replies"),
        (gzip.compress(part(1))[:-20], "does not decompress"),
        ({"series": "gone.patch\n"}, "series:1: no such patch"),
        ({"series": "# a.patch\n", "a.patch": diff()}, "names none"),
        ({"series": "\na.patch --fuzz\n", "a.patch": diff()}, "series:2: only -pN and -R"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_doubtful_series_is_refused(content, message):
    with pytest.raises(ZcbedError, match=message):
        taken(content)


def test_options_of_a_quilt_series_hold_in_each_step(source):
    deep = diff().replace(" a/", " a/linux/").replace(" b/", " b/linux/")
    revert = diff("int reverted;", "int patched;")
    write(Path("q"), {"series": "deep -p2\nrevert -R\n", "deep": deep, "revert": revert})
    last = series_steps(KernelRequest(patches=("q/series",)))[-1]
    for arguments in (["q"], last.request.patches):
        tree = apply_patches(source.store, source.tree, read_series(arguments))
        assert "int reverted;" in source.store.read("cat-file", "blob", f"{tree}:net/core.c")
