"""Bad input and a broken environment end in one message and exit status 2."""

import os
from pathlib import Path

import pytest
from commands import BIN, ONE_TEST, finish, refusal, start, with_stand_in, zcbed
from fake_kernels import bzimage, write

from zcbed.cli.main import main
from zcbed.report.directory import claimed

FILES = {
    "empty": "",
    "notes.txt": "not a kernel\n" * 999,
    "truncated": bzimage()[:-40],
    "tiny": bzimage(config="CONFIG_INET=y\n"),
    "broken.toml": "description = \n",
    "typo.toml": 'descripton = "x"\n',
    "option.toml": 'description = "x"\nnic.options.host_tso5 = false\n'
    '[[expect]]\nresult = "copied"\nreason = "x"\n',
    "test_syntax.py": "def test_(:\n",
    "test_exit.py": "import sys\nsys.exit(0)\n",
    "version.toml": f"version = {'9' * 5000}\n",
    "dots.toml": "a." * 100_000 + "a = 1\n",
    "repeat.toml": "[[fault]]\nname = 'x'\nkernels = '6.1'\ntests = 'x'\nreason = 'x'\n"
    "symptom = 'a{99999999999}'\n",
    "test_import.py": "import zcbed.nowhere\n",
    "test_marker.py": 'from zcbed.testing import on\n@on("vetj")\ndef test_it(flow): ...\n',
}
PATHS = "paths/test_copied_flag.py"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kernel", "nowhere", PATHS], "no such kernel"),
        (["--kernel", "empty", PATHS], "not a kernel image"),
        (["--kernel", "notes.txt", PATHS], "not a kernel image"),
        (["--kernel", "truncated", PATHS], "truncated"),
        (["--kernel", "tiny", PATHS], "cannot boot as a guest: it lacks CONFIG_9P_FS"),
        (["--kernel", "debian:6.13", PATHS], "unknown Debian series '6.13'"),
        (["--topology", "virtio-nosg"], "did you mean 'virtio-no-sg'?"),
        (["--topology", "nowhere.toml"], "cannot read nowhere.toml"),
        (["--topology", "broken.toml"], "broken.toml: not valid TOML: Invalid value (at line 1"),
        (["--topology", "typo.toml"], "did you mean 'description'?"),
        (["--topology", "option.toml", PATHS], "unknown NIC option 'host_tso5'; did you mean"),
        (["-k", "nothing_has_this_name", PATHS], "no test matches -k 'nothing_has_this_name'"),
        (["-k", "tcp and", PATHS], "Wrong expression passed to '-k'"),
        (["--topology", "veth", ONE_TEST], "no test matches"),
        ([f"{PATHS}::test_nothing"], "no test matches"),
        (["test_nowhere.py"], "there is no test file or directory 'test_nowhere.py'"),
        (["notes.txt"], "no test matches"),
        (["test_syntax.py"], "SyntaxError"),
        (["test_import.py"], "No module named 'zcbed.nowhere'"),
        (["test_exit.py"], "cannot load test_exit.py: it calls sys.exit()"),
        (["--topology", "version.toml"], "version.toml: not valid TOML"),
        (["--topology", "dots.toml"], "more than the limit of 100 parts"),
        (["--list", "--known-faults", "repeat.toml"], "repeat.toml: fault #1.symptom"),
        (["test_marker.py"], "test_marker.py::test_it: unknown topology 'vetj'; did you mean"),
        (["--out", "notes.txt", PATHS], "is a file, not a directory"),
        (["--out", "notes.txt/below", PATHS], "cannot create --out"),
        (["--append", 'dyndbg="file x'], "unclosed quote"),
        (["--append", "quiet -- single"], "those after -- are init's"),
        (["--append", "x" * 3000, PATHS], "command line would exceed"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_run_refuses(tmp_path, debian, words, message):
    write(tmp_path, FILES)
    assert message in refusal("run", *words)
    assert (tmp_path / "notes.txt").read_text() == FILES["notes.txt"]


@pytest.mark.parametrize(
    ("count", "message"),
    [(None, "limit of 1024 MiB"), (20_000_000, "limit of 8,000,000"), (1_000_000, "is damaged")],
)
def test_absurd_results_are_refused_within_2_gb(count, message):
    if count:
        Path("results.json").write_text('{"tests": [' + "{}," * count + "{}]}")
    else:
        Path("results.json").symlink_to("/dev/zero")
    done = finish(start("prlimit", "--as=2000000000", BIN / "zcbed", "compare", ".", "."))
    assert done.returncode == 2
    assert message in done.stderr


def test_a_mistake_of_ours_does_not_blame_the_kernel(monkeypatch, capsys):
    monkeypatch.setattr("zcbed.cli.doctor.execute", lambda _: {}["missing"])
    assert main(["doctor"]) == 2
    assert capsys.readouterr().err.startswith("zcbed: internal error at test_bad_input.py:")


def test_misspelt_command():
    assert "did you mean 'doctor'?" in refusal("docter")


@pytest.mark.parametrize("words", [("--kernel", "nowhere"), ("--topology", "vetj")])
def test_plain_pytest_refuses_in_the_same_way(tmp_path, words):
    write(tmp_path, {"test_mine.py": "def test_it(flow): ...\n"})
    done = finish(start(BIN / "pytest", *words))
    assert done.returncode == 2
    assert done.stderr.startswith("zcbed: ") and words[1] in done.stderr


def test_refusal_keeps_the_results_of_an_earlier_run(tmp_path):
    stored = Path(__file__).with_name("data").joinpath("results-v1.json").read_text()
    write(tmp_path, {"out/results.json": stored})
    refusal("run", "--kernel", "nowhere", "--out", "out", PATHS)
    assert (tmp_path / "out/results.json").read_text() == stored


def test_directory_of_a_live_run_is_refused(tmp_path):
    with claimed(tmp_path):
        assert "another run is writing" in refusal("run", "--out", tmp_path, PATHS)


def test_cache_that_is_a_file(tmp_path):
    (tmp_path / "cache").touch()
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert "cannot use the cache" in refusal("run", PATHS, env=environment)


def test_missing_qemu_points_to_the_doctor_who_names_the_package(debian):
    environment = {**os.environ, "PATH": "/nowhere"}
    assert "`zcbed doctor` says how" in refusal("run", PATHS, env=environment)
    done = zcbed("doctor", env=environment)
    assert done.returncode == 2
    assert "apt-get install qemu-system-x86" in done.stdout


def test_doctor_is_content_without_taps_but_says_so(tmp_path):
    environment = with_stand_in(tmp_path / "bin", "unshare", "echo not permitted >&2; exit 1")
    done = zcbed("doctor", env=environment)
    assert done.returncode == 0
    assert "e1000 on a hub, since no tap could be made (not permitted)" in done.stdout


def test_run_in_which_everything_is_skipped_is_no_pass(tmp_path, debian):
    write(tmp_path, {"test_mine.py": "import pytest\ndef test_it(kernel): pytest.skip('no')\n"})
    done = zcbed("run", "test_mine.py")
    assert done.returncode == 2
    assert "NO VERDICT: 1 skip" in done.stdout
