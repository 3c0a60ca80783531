"""One QEMU process: its console, its monitor, and the port to the agent."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from qemu.qmp import QMPError
from qemu.qmp.legacy import QEMUMonitorProtocol

from zcbed.errors import ZcbedError
from zcbed.machine.splats import last_lines
from zcbed.tools import dying_with_parent

_MONITOR_DEADLINE = 30.0
_CONSOLE_LIMIT = 16 << 20


def _tied_to_this_thread() -> list[str]:
    """Have the kernel end a command with its caller, even after SIGKILL.

    The shell covers a caller that dies before setpriv has asked for that.
    """
    if_still_ours = ["/bin/sh", "-c", '[ "$PPID" = "$0" ] && exec "$@"', str(os.getpid())]
    return [*dying_with_parent(), *if_still_ours]


class Qemu:
    def __init__(
        self,
        command: Sequence[str],
        descriptors: Sequence[int],
        console_log: Path | None,
        *,
        printed_before: bytes = b"",
    ) -> None:
        """`printed_before` is the console of the boot, if this QEMU restores a guest."""
        log = console_log.open("ab", buffering=0) if console_log else None
        self.agent_port, agent_end = socket.socketpair()
        self._monitor_port, monitor_end = socket.socketpair()
        self._monitor: QEMUMonitorProtocol | None = None
        self._console = bytearray()
        self.log_error: str | None = None
        ports = [
            *("-chardev", f"socket,id=agent,fd={agent_end.fileno()}"),
            *("-device", "virtio-serial-pci,max_ports=2"),
            *("-device", "virtserialport,chardev=agent,name=zcbed.agent"),
            *("-chardev", f"socket,id=qmp,fd={monitor_end.fileno()}"),
            *("-qmp", "chardev:qmp"),
        ]
        with agent_end, monitor_end:
            self._process = subprocess.Popen(
                [*_tied_to_this_thread(), *command, *ports],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[*descriptors, agent_end.fileno(), monitor_end.fileno()],
                start_new_session=True,
            )
        self._record(printed_before, log)
        self._reader = threading.Thread(target=self._read_console, args=[log], daemon=True)
        self._reader.start()

    @property
    def console(self) -> str:
        """All that the guest and QEMU itself have printed."""
        return self._console.decode(errors="replace").replace("\r", "")

    def command(self, name: str, /, **arguments: Any) -> Any:
        """Run a QMP command."""
        with self._monitored(name) as monitor:
            reply = monitor.cmd_obj({"execute": name, "arguments": arguments})
        if "error" in reply:
            raise ZcbedError(f"QEMU refused {name}: {reply['error']['desc']}")
        return reply["return"]

    def save(self, file: IO[bytes]) -> None:
        """Write the guest's state, and let it go on."""
        ours, theirs = socket.socketpair()
        ours.settimeout(_MONITOR_DEADLINE)
        self.command("stop")  # Under emulation, QEMU can miss a write of a guest that runs.
        try:
            with ours, ours.makefile("rb") as state:
                with theirs, self._monitored("getfd") as monitor:
                    monitor.send_fd_scm(theirs.fileno())
                    self.command("getfd", fdname="state")
                self.command("migrate-set-parameters", **{"max-bandwidth": 1 << 40})
                self.command("migrate", uri="fd:state")
                shutil.copyfileobj(state, file)
        finally:
            status = self._status_after("query-migrate", "setup", "active", "device")
            self.resume()
        if status != "completed":
            raise ZcbedError("QEMU did not save the guest")

    def resume(self) -> None:
        """Run the guest, once it is saved or restored."""
        self._status_after("query-status", "inmigrate", "finish-migrate")
        self.command("cont")

    def wait_for_exit(self, seconds: float) -> bool:
        """Let a dying guest finish its last words, and say whether it has."""
        self._reader.join(seconds)
        if ended := not self._reader.is_alive():
            self._process.wait()
        return ended

    def disturbance(self) -> str | None:
        """Why QEMU is silent, if not by the guest's doing. A panic makes it exit with 0."""
        if (status := self._process.poll()) is None:
            state = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(") ")[2][0]
            return "QEMU was stopped by SIGSTOP or a debugger" if state in "Tt" else None
        caught = re.search(r"(?m)qemu-system\S+: terminating on signal (\d+)", self.console)
        if number := max(-status, 0) or (caught and int(caught[1])):
            name = {known.value: known.name for known in signal.Signals}.get(number, number)
            return f"QEMU was ended by {name}"
        return f"QEMU failed: {last_lines(self.console, 1)}" if status else None

    def close(self) -> None:
        if self._monitor is not None:
            monitor, self._monitor = self._monitor, None
            with contextlib.suppress(QMPError, EOFError, OSError):  # QEMU may have gone first.
                monitor.close()
        self._process.kill()
        self._process.wait()
        self.wait_for_exit(1)
        self.agent_port.close()
        self._monitor_port.close()

    @contextlib.contextmanager
    def _monitored(self, what: str) -> Iterator[QEMUMonitorProtocol]:
        try:
            if self._monitor is None:
                self._monitor = QEMUMonitorProtocol(self._monitor_port)
                self._monitor.settimeout(_MONITOR_DEADLINE)
                self._monitor.connect()
            yield self._monitor
        except (QMPError, EOFError, OSError) as error:
            raise ZcbedError(f"QEMU did not answer {what}: {error}") from error

    def _status_after(self, query: str, *passing: str) -> str | None:
        deadline = time.monotonic() + _MONITOR_DEADLINE
        while (status := self.command(query).get("status")) in passing:
            if time.monotonic() > deadline:
                raise ZcbedError(f"QEMU stays in the state {status}")
            time.sleep(0.005)
        return cast(str | None, status)

    def _record(self, text: bytes, log: IO[bytes] | None) -> None:
        if len(self._console) < _CONSOLE_LIMIT:
            self._console += text
            try:
                if log and not self.log_error and log.write(text) < len(text):
                    log.write(b"\n")  # After a short write, this one tells the cause.
            except OSError as error:
                self.log_error = f"cannot write the console's log: {error.strerror}"

    def _read_console(self, log: IO[bytes] | None) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._record(line, log)
        if log:
            log.close()
