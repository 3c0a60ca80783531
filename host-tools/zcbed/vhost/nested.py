"""A real QEMU with vhost=on inside the kernel under test, whose guest runs that kernel too.

The inner guest has an agent like any other. Its port leads through the outer guest to the host.
"""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.guest.boot import MachineSpec, boot_command
from zcbed.guest.channel import Channel
from zcbed.guest.checks import Checks
from zcbed.guest.guest import Guest
from zcbed.guest.patience import Patience
from zcbed.guest.sockets import inet_address
from zcbed.machine.splats import last_lines
from zcbed.machine.virtme import export_read_only
from zcbed.net.lab import Lab
from zcbed.vhost import links
from zcbed.vhost.frames import UDP_PORT
from zcbed.vhost.host import ZEROCOPY_ON, VhostHost
from zcbed.vhost.network import Network
from zcbed.vhost.routes import BEYOND, SENDER_ADDRESSES, WIRE
from zcbed.zerocopy.sender import Sender
from zcbed.zerocopy.trial import Trial

_HOST_TAG, _HOST = "zcbed.host", "/host"
_PORT_NAME = "zcbed.inner"
_MS_BIND = 0x1000
_INNER_MIB = 512
_SLOWDOWN = 4


@contextlib.contextmanager
def nested_guest(lab: Lab, check: Checks, zerocopy: bool) -> Iterator[tuple[VhostHost, Sender]]:
    """Boot both guests, and audit both afterwards. The inner one's NIC is a tap on the bridge.

    This gives the outer one, and a UDP socket of the inner one that is connected to the wire.
    """
    with contextlib.ExitStack() as stack:
        address = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zcbed-")), "port")
        listener = stack.enter_context(socket.create_server(str(address), family=socket.AF_UNIX))
        own_lab = stack.enter_context(Lab(lab.kernel, _outer_spec(lab.spec, address)))
        outer = own_lab.guest([ZEROCOPY_ON] if zerocopy else [])
        lab.accel, lab.network = lab.accel or own_lab.accel, lab.network or own_lab.network
        port = stack.enter_context(listener.accept()[0])
        outer.require("KVM_AMD")
        vhost = VhostHost(_audited(outer, stack, check), "tap", zerocopy=zerocopy)
        inner = _boot_inner(outer, vhost.network, Channel(port, outer.agent.channel.call_numbers))
        trial = _audited(inner, stack, check)
        _connect(inner, vhost.network)
        sock = inner.initial_namespace.socket()
        sock.queue_connect(inet_address(BEYOND, UDP_PORT))
        yield vhost, trial.audited(Sender(inner, trial.memory, sock, socket.AF_INET))


def _audited(guest: Guest, stack: contextlib.ExitStack, check: Checks) -> Trial:
    trial = Trial(guest, check=check)
    trial.defer(guest.check_health)
    stack.callback(trial.finish)
    return trial


def _outer_spec(spec: MachineSpec, address: Path) -> MachineSpec:
    devices = (
        *spec.qemu_arguments,
        *export_read_only(Path("/"), _HOST_TAG),
        *("-chardev", f"socket,id=inner,path={str(address).replace(',', ',,')}"),
        *("-device", "virtio-serial-pci,id=nested,max_ports=2"),
        *("-device", f"virtserialport,bus=nested.0,chardev=inner,name={_PORT_NAME}"),
    )
    # An emulated CPU has AMD's virtualization on every host, whether or not its KVM nests.
    return MachineSpec(
        "tcg", spec.boot_arguments, memory_mib=1024 + _INNER_MIB, qemu_arguments=devices
    )


def _boot_inner(outer: Guest, network: Network, channel: Channel) -> Guest:
    """Run the host's own QEMU, on the host's files, so that every path stays as it is."""
    outer.mount_host(_HOST_TAG, _HOST)
    for directory in ("/dev", "/proc"):
        outer.agent.post("mount", directory, _HOST + directory, None, _MS_BIND, None)
    named = outer.run("sh", "-c", f"grep -l {_PORT_NAME} /sys/class/virtio-ports/*/name")
    qemu = network.namespace.start(
        *("chroot", _HOST),
        *boot_command(outer.kernel, MachineSpec(boot_arguments=("ipv6.disable=1",))),
        *("-machine", "pc", "-accel", "kvm", "-cpu", "host", "-m", str(_INNER_MIB)),
        *("-chardev", f"pipe,id=agent,path=/dev/{Path(named).parent.name}"),
        *("-device", "virtio-serial-pci,max_ports=2"),
        *("-device", "virtserialport,chardev=agent,name=zcbed.agent"),
        *("-netdev", "tap,id=net,ifname=nested,script=no,downscript=no,vhost=on"),
        # With the event index, the driver would sleep until most of its frames are back.
        *("-device", "virtio-net-pci,netdev=net,event_idx=off,romfile="),
    )
    patience = Patience(_SLOWDOWN * outer.patience.factor)
    if not (greeting := channel.greeting(4 * patience.hang_seconds)):
        qemu.refresh()
        console = last_lines(qemu.stderr.decode(errors="replace"))
        raise ZcbedError(f"the nested guest did not boot; its QEMU's output ends with:\n{console}")
    # It has no QEMU of its own on the host, and ends with the outer guest.
    return Guest(outer.kernel, outer.qemu, outer.fabric, channel, patience, greeting)


def _connect(inner: Guest, network: Network) -> None:
    tap = network.device("nested")
    links.enslave(tap, network.bridge)
    network.set_up(tap, True)
    inner.require("VIRTIO_NET")
    inner.initial_namespace.configure(
        [
            "ip link set eth0 up",
            f"ip address add {SENDER_ADDRESSES[4]}/24 dev eth0",
            f"ip neighbour replace {BEYOND} lladdr {WIRE.mac.hex(':')} dev eth0",
        ]
    )
    limit = "/sys/class/net/eth0/queues/tx-0/byte_queue_limits/limit_min"
    if inner.exists(limit):
        inner.write(limit, "max")
    inner.patience.until(
        lambda: inner.read("/sys/class/net/eth0/operstate").strip() == "up", "eth0 stays down"
    )
