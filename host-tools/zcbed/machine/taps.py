"""Run inside a new network namespace: make bridged taps, hand them to the parent, and exit.

From then on only those descriptors keep the namespace alive, so it ends with the run, however
the run ends. Started as a script, so it imports nothing of zcbed.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

_TUNSETIFF = 0x400454CA
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x100, 0x1000, 0x4000

MONITOR = "monitor"
"""Sees every frame, segmented and checksummed as on a cable, and can inject some."""
STALL = "stall"
"""Takes a minute per frame; frames sent here stay charged to the tap that they came from."""
STALL_MAC = "02:00:00:00:00:ff"


def _open_tap(name: str, flags: int) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags | _IFF_NO_PI))
    return tap


def _run(tool: str, *commands: str) -> None:
    subprocess.run([tool, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _main(parent: socket.socket, queues: dict[str, int]) -> None:
    for quiet in Path("/proc/sys/net").glob("ipv6/conf/default/disable_ipv6"):
        if os.access(quiet, os.W_OK):
            quiet.write_text("1")
    taps = [_open_tap(name, _IFF_TAP) for name in (MONITOR, STALL)]
    for name, count in queues.items():
        flags = _IFF_TAP | _IFF_VNET_HDR | (_IFF_MULTI_QUEUE if count > 1 else 0)
        taps += [_open_tap(name, flags) for _ in range(count)]
    _run(
        "ip",
        # Without ageing time a bridge learns nothing, and floods like a hub.
        "link add hub up type bridge ageing_time 0 mcast_snooping 0",
        *(f"link set {name} txqueuelen 32000 master hub" for name in (MONITOR, *queues)),
        f"link set {STALL} master hub up",
        f"link set {STALL} type bridge_slave flood off mcast_flood off",
        f"link set {MONITOR} up",
    )
    _run("bridge", f"fdb add {STALL_MAC} dev {STALL} master static")
    _run("tc", f"qdisc add dev {STALL} root tbf rate 8bit burst 100 limit 1mb")
    control = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    socket.send_fds(parent, [b"taps"], [control.fileno(), *taps])


if __name__ == "__main__":
    try:
        _main(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
