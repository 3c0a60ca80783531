"""Running the kernel's make."""

import functools
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from zcbed.kernel.model import BuildError, Progress
from zcbed.kernel.toolchain import Toolchain
from zcbed.meter import meter
from zcbed.tools import find_tool

_PROGRESS_SECONDS, _BAR_SECONDS = 15, 0.5
# Anything else, KBUILD_OUTPUT and KCFLAGS above all, would change the kernel but not its key.
_INHERITED = re.compile(r"PATH|HOME|TMPDIR|LD_LIBRARY_PATH|PKG_CONFIG_PATH|XDG_\w+|CCACHE_\w+")
_FIXED = {
    "LANG": "C.UTF-8",
    "LOCALVERSION": "",
    "KBUILD_BUILD_USER": "zcbed",
    "KBUILD_BUILD_HOST": "zcbed",
    "KBUILD_BUILD_VERSION": "1",
    "KBUILD_BUILD_TIMESTAMP": "Thu Jan  1 00:00:00 UTC 1970",
}
# Ends make's whole process group when the pipe $0 closes, as it does however we die.
_GUARD = '{ read -r -u "$0"; kill -TERM 0; } & "$@"'
_ERRORS = (
    r"\b[Ee]rror: |^ERROR: |undefined reference|multiple definition|not found$|syntax error",
    r"\*\*\* ",
)
_TOO_OLD = re.compile(
    r"(?m)^\*\*\* (?:C compiler|Compiler|Assembler|Linker) is too old.*\n(?:\*\*\* .*\n)*"
)


@dataclass(frozen=True)
class Make:
    root: Path
    """Holds src/, obj/ and the log."""
    toolchain: Toolchain
    lock: int
    """make inherits it, so the workspace stays locked until the last compiler is gone."""
    progress: Progress

    @property
    def log(self) -> Path:
        return self.root / "build.log"

    @functools.cached_property
    def variables(self) -> list[str]:
        return ["O=../obj", *self.toolchain.variables()]

    def __call__(self, *targets: str, objects: int | None = None) -> None:
        """With the number of `objects` to expect, it shows a bar."""
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        # With paths relative to the workspace, all workspaces share ccache's objects.
        env |= {**_FIXED, "CCACHE_BASEDIR": str(self.root), "CCACHE_NOHASHDIR": "1"}
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        command = [str(find_tool("make")), "-C", "src", jobs, *self.variables, *targets]
        watched, lifeline = os.pipe()
        process = None
        try:
            with self.log.open("ab") as log:
                process = subprocess.Popen(
                    [find_tool("bash"), "-c", _GUARD, str(watched), *command],
                    cwd=self.root,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=(watched, self.lock),
                    start_new_session=True,
                )
            status = self._wait(process, objects)
        finally:
            os.close(watched)
            os.close(lifeline)
            if process:
                process.wait()
        if status:
            raise self._failure()

    def _wait(self, process: "subprocess.Popen[bytes]", expected: int | None) -> int:
        start = time.monotonic()
        with meter("building") as advance:
            while True:
                try:
                    return process.wait(_PROGRESS_SECONDS if expected is None else _BAR_SECONDS)
                except subprocess.TimeoutExpired:
                    objects = re.findall(r"(?m)^  (?:CC|AS) .*?(\S+)$", self._output())
                if expected is not None:
                    done = len(objects)  # The last step is the link.
                    advance(done, max(expected, done) + 1, objects[-1] if objects else "")
                elif objects:
                    seconds = time.monotonic() - start
                    self.progress(f"{len(objects)} objects in {seconds:.0f} s, at {objects[-1]}")

    def _output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def _failure(self) -> BuildError:
        # The next build in this workspace overwrites the log, maybe before anyone has read it.
        kept = self.root / f"failed-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        shutil.copyfile(self.log, kept)
        error = first_error(self._output())
        error = error.replace(f"{self.root}/src/", "").replace("../src/", "")
        return BuildError(f"the kernel does not build:\n{error}\nThe full log is {kept}")


def first_error(log: str) -> str:
    """The first error, with the source lines that the compiler quotes below it."""
    if found := _TOO_OLD.search(log):
        return f"{found[0]}--make-option names another, as in CC=gcc-14 or LLVM=-19."
    for pattern in _ERRORS:
        if found := re.search(rf"(?m)^(?=.*?(?:{pattern})).*(\n +\d* \|.*)*", log):
            return found[0]
    return "\n".join(log.splitlines()[-10:])
