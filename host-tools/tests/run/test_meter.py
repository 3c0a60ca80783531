import os
import pty
import subprocess
import sys

WORK = """
import sys
from zcbed.meter import meter
with meter("tests", lambda done, total, _: print(done, "of", total, file=sys.stderr)) as advance:
    advance(3, 7, "[one] failed")
    print("a line", file=sys.stderr)
    print("the verdict")
print("rich" in sys.modules)
"""


def work(stderr):
    command, env = [sys.executable, "-c", WORK], {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=env, text=True)


def test_a_terminal_gets_a_bar_and_standard_output_stays_clean():
    ours, theirs = pty.openpty()
    assert work(theirs).stdout == "the verdict\nTrue\n"
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal:
        while b"[one] failed" not in shown or b"a line" not in shown:
            shown += terminal.read(4096)
    assert b"3/7" in shown
    assert b"left" in shown


def test_a_log_gets_plain_lines():
    done = work(subprocess.PIPE)
    assert (done.stdout, done.stderr) == ("the verdict\nFalse\n", "3 of 7\na line\n")
