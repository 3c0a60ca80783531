"""From a message id to a reply, with the real b4 and git. The archive is a server of the test's."""

import email
import email.policy
import gzip
import http.server
import os
import re
import socket
import threading
from email.header import Header
from pathlib import Path
from urllib.parse import unquote

import pytest
from fake_kernels import commit, diff, git
from scripted_runs import SymbolSuite

from zcbed.cli import check
from zcbed.cli.main import main
from zcbed.errors import ZcbedError
from zcbed.kernel import archive
from zcbed.kernel.mail import read_mails
from zcbed.kernel.model import KernelRequest
from zcbed.kernel.patches import read_series
from zcbed.kernel.series import on_stated_base
from zcbed.verdict.reply import reply_to


def mail(name, subject, body="", parent=None, author="Ann <ann@example.invalid>"):
    answers = f"In-Reply-To: <{parent}@x.invalid>\n" if parent else ""
    return (
        f"From mboxrd@z Thu Jan  1 00:00:00 1970\nFrom: {author}\nTo: list@example.invalid\n"
        f"Subject: {subject}\nMessage-ID: <{name}@x.invalid>\n{answers}\nWhy.\n---\n{body}\n"
    )


def thread(base="0" * 40):
    other = "bob@example.invalid"
    return [
        mail("old", "[PATCH net] old", diff(new="int old;")),
        mail("cover", "[PATCH net v2 0/2] both", f"base-commit: {base}\n", "old"),
        mail("two", "[PATCH net v2 2/2] two", diff("int one;", "int breaks_test_a;"), "cover"),
        mail("one", "[PATCH net v2 1/2] one", diff(new="int one;"), "cover"),
        mail("review", "SV: [PATCH net v2 1/2] one", diff(new="int idea;"), "one", other),
        mail("rival", "[PATCH net v2 1/2] rival", diff(new="int rival;"), "review", other),
    ]


def use_archive(monkeypatch, port):
    """b4 knows no other server, and has no proxy."""
    for name in [name for name in os.environ if re.search("(?i)_proxy$|^GIT_", name)]:
        monkeypatch.delenv(name)
    host = f"http://127.0.0.1:{port}"
    masks = "".join(f"{name}mask = {host}/all/%s\n" for name in ("mid", "link", "search"))
    Path("gitconfig").write_text(f"[b4]\n{masks}attestation-policy = off\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(Path("gitconfig").absolute()))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(Path("cache").absolute()))
    archive._fetch.cache_clear()
    return host


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            wanted = re.fullmatch(r"/all/(.+)/t.mbox.gz", unquote(self.path))
            mbox = "".join(served.mails)
            known = wanted and f"Message-ID: <{wanted[1]}>" in mbox
            self.send_response(200 if known else 404)
            self.end_headers()
            self.wfile.write(gzip.compress(mbox.encode()) if known else b"")

        def do_HEAD(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.mails, served.asked = thread(), []
        served.host = use_archive(monkeypatch, served.server_port)
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        yield served
        served.shutdown()


def dry_run(file):
    """The recipients, and the headers as git would send them."""
    words = ("--dry-run", "--confirm=never", "--smtp-server=/bin/false", Path(file).absolute())
    output = git(".", "send-email", "--from=me@example.invalid", "--suppress-cc=self", *words)
    assert "Result: OK" in output
    return set(re.search(r"(?m)^Sendmail: .* -i (.*)", output)[1].split()), output


def test_one_command_from_an_id_to_a_reply(tree, server, monkeypatch, capfd):
    monkeypatch.setattr(check, "Suite", SymbolSuite)
    server.mails = thread(git(tree, "rev-parse", "HEAD").strip())
    commit(tree, "The series does not apply here", {"net/core.c": ""})
    assert main(["check", "--kernel", str(tree), "--patch", "two@x.invalid", "--out", "out"]) == 1
    verdict, said = capfd.readouterr()
    assert "REGRESSION" in verdict and Path("out/reply.eml").read_text().endswith(verdict)
    assert (said.count("leaving out the diff"), len(server.asked)) == (3, 1)
    recipients, headers = dry_run("out/reply.eml")
    assert recipients == {"ann@example.invalid", "list@example.invalid"}
    assert "In-Reply-To: <cover@x.invalid>" in headers
    assert "Subject: Re: [PATCH net v2 0/2] both" in headers


@pytest.mark.parametrize(
    ("argument", "titles"),
    [
        ("<old@x.invalid>", "old"),
        ("{}/all/review%40x.invalid/T/#u", "one two"),
        ("{}/project/netdevbpf/cover/cover@x.invalid/", "one two"),
    ],
)
def test_mail_stands_for_its_version_of_the_series(server, argument, titles):
    assert [patch.title for patch in read_series([argument.format(server.host)])] == titles.split()


@pytest.mark.parametrize(
    ("mails", "argument", "message"),
    [
        (thread(), "nobody@x.invalid", "knows no such message id; check it"),
        ([mail("talk", "a question")], "talk@x.invalid", "holds no patch; name a mail"),
        (thread()[:3], "two@x.invalid", "lacks patch 1/2"),
        (thread(), "two@x.invalid", "names its base-commit, but .* has no commit '0000"),
        ([], "{}/project/netdevbpf/list/?series=7", "holds no message id"),
        ([], "two@x.invalid.mbx", "no such patch"),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "",
)
def test_bad_input(tree, server, capfd, mails, argument, message):
    server.mails = mails
    assert main(["check", "--kernel", str(tree), "--patch", argument.format(server.host)]) == 2
    assert re.search(message, capfd.readouterr().err.splitlines()[-1])
    assert len(server.asked) == bool(mails)


def test_archive_that_cannot_be_reached(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_archive(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(ZcbedError, match=r"check the network.*save the thread") as caught:
            read_series(["two@x.invalid"])
        assert "Traceback" not in str(caught.value)
        monkeypatch.setenv("PATH", "/nowhere")
        with pytest.raises(ZcbedError, match="b4 is not installed: sudo"):
            read_series(["two@x.invalid"])


@pytest.mark.parametrize(
    ("suffix", "trailer", "moves"),
    [
        ("", "base-commit: {}", True),
        ("@.", "base-commit: {}", False),
        ("@HEAD", "base-commit: {}", False),
        ("", "base-commit: 0123456789ab", False),
        ("", "base-commit: {}\nprerequisite-patch-id: 0123", False),
    ],
)
def test_base_of_a_saved_mail(tree, suffix, trailer, moves):
    head = git(tree, "rev-parse", "HEAD").strip()
    Path("saved").write_text(mail("a", "[PATCH] a", f"{diff()}\n{trailer.format(head)}"))
    request, said = KernelRequest(f"{tree}{suffix}", ("saved",)), []
    assert on_stated_base(request, said.append).spec == (
        f"{tree}@{head}" if moves else request.spec
    )
    assert len(said) == (not suffix)


@pytest.mark.parametrize(
    "text",
    [
        "naïve\nBcc: other@example.invalid\n\n$(false) `false`",
        "=?utf-8?q?a=0ABcc:_other@example.invalid?=",
        "*** SUBJECT HERE *** <other@example.invalid>, " + "x" * 900,
    ],
    ids=["line ends", "encoded twice", "long"],
)
def test_subject_and_author_stay_text(text):
    encoded = Header(text, "utf-8").encode()
    raw = mail("a", encoded, diff(), author=f"{encoded} <ann@example.invalid>")
    (posted,) = read_mails(raw.encode())
    Path("reply.eml").write_text(reply_to(posted, "Cc: other@example.invalid\n"))
    assert dry_run("reply.eml")[0] == {"ann@example.invalid", "list@example.invalid"}
    reply = email.message_from_bytes(Path("reply.eml").read_bytes(), policy=email.policy.default)
    assert (reply["Subject"], reply["Bcc"]) == (f"Re: {' '.join(text.split())}", None)
