"""Whether the guest's kernel has complained since the last look."""

import errno
import os
import re

from zcbed.guest.arguments import Out
from zcbed.guest.process import Process
from zcbed.machine.splats import find_splat

_TAINTS = {4: "a machine check", 5: "a bad page", 7: "an oops", 9: "a warning", 14: "a soft lockup"}
_RECORD = re.compile(r"(\d+),[^;]*;(.*)")
_READS_PER_TRIP = 64


class Health:
    def __init__(self, agent: Process) -> None:
        self._agent = agent
        self._log = agent.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        self._taint_file = agent.open("/proc/sys/kernel/tainted")
        self._taint = 0

    def complaint(self) -> str | None:
        """Return what the kernel reported since the last call, if it reported any bug."""
        taint = Out(32, counted=True)
        read = self._agent.submit("pread64", self._taint_file, taint, taint.size, 0)
        splat = find_splat(self._new_log())
        read.result()
        gained, self._taint = int(taint.data) & ~self._taint, int(taint.data)
        reasons = [reason for bit, reason in _TAINTS.items() if gained >> bit & 1]
        return splat or (f"the kernel is tainted by {' and '.join(reasons)}" if reasons else None)

    def _new_log(self) -> str:
        lines, count = [], 1
        while True:
            records = [Out(8192, counted=True) for _ in range(count)]
            reads = [self._agent.submit("read", self._log, out, out.size) for out in records]
            statuses = [read.status() for read in reads]
            for record in records:
                found = _RECORD.match(record.data.decode(errors="replace"))
                # Priorities from 8 up belong to what user space wrote.
                if found and int(found[1]) < 8:
                    lines.append(found[2].replace(r"\x0a", "\n").replace(r"\x09", "\t"))
            if statuses[-1] < 0 and statuses[-1] != -errno.EPIPE:
                return "\n".join(lines)
            count = _READS_PER_TRIP
