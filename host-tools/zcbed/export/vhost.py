"""vhost-net's backends, its transmit queue, and the frames in it."""

import dataclasses
import inspect
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from zcbed.export import structures
from zcbed.export.calls import returned
from zcbed.export.literals import flags, string
from zcbed.export.script import Claim
from zcbed.export.tape import TAPE, leave_out, name_of, quietly, refuse, translates, watch
from zcbed.export.values import Listing, flag
from zcbed.guest.process import BackgroundCall
from zcbed.net.device import Device
from zcbed.vhost import backends
from zcbed.vhost import device as vhost
from zcbed.vhost import ledger as vhost_ledger
from zcbed.vhost.backends import Backend
from zcbed.vhost.device import VhostDevice
from zcbed.vhost.frames import ETHERNET_HEADER, Flaw, Frame
from zcbed.vhost.host import VhostHost
from zcbed.vhost.ledger import Sent
from zcbed.vhost.network import Network
from zcbed.vhost.ring import Ring
from zcbed.vhost.routes import SINK
from zcbed.vhost.vring import Segment

_FEATURES = {
    vhost.F_VERSION_1: "1ULL << VIRTIO_F_VERSION_1",
    vhost.F_EVENT_IDX: "1 << VIRTIO_RING_F_EVENT_IDX",
    vhost.F_VIRTIO_NET_HDR: "1 << VHOST_NET_F_VIRTIO_NET_HDR",
}
_TAP_FLAGS = {0x10: "IFF_NAPI", 0x20: "IFF_NAPI_FRAGS", 0x4000: "IFF_VNET_HDR"}
_rings: dict[Sent, Ring] = {}
_last_look: dict[Ring, int] = {}
_taps: list[Backend] = []


@translates(Network, "__init__")
def _network(make: Callable[[], None], network: Network, *_: object) -> None:
    with TAPE.setting_up():
        make()
    for tap in _taps if network.kind == "tap" else _taps[:1]:
        _await_carrier(tap.device)


@translates(Network, "_await_forwarding")
def _forwarding(wait: Callable[[], None], _: Network, port: Device) -> None:
    quietly(wait)
    if not TAPE.in_setup:
        _await_carrier(port)


def _await_carrier(port: Device) -> None:
    show = shlex.join(["bridge", "-n", name_of(port.namespace), "link", "show", "dev", port.name])
    TAPE.wait(TAPE.claim(f"status_of({string(f'{show} | grep -q forwarding')})", "==", 0))


@translates(backends, "open_tap", "open_macvtap")
def _open(make: Any, *_: object, **__: object) -> Backend:
    backend: Backend = quietly(make)
    given = inspect.signature(make.func).bind(*make.args, **make.keywords).arguments
    device, node = backend.device, "/dev/net/tun"
    if make.func.__name__ == "open_macvtap":
        node = f"/run/netns/.{device.name}"
        directory = shlex.quote(f"/sys/class/net/{device.name}")
        numbers = f'$(cat {directory}/macvtap/*/dev | tr : " ")'
        TAPE.command(device.namespace, "sh", "-c", f"mknod {shlex.quote(node)} c {numbers}")
    elif TAPE.in_setup:  # run.sh has to configure it before the program opens it.
        TAPE.command(device.namespace, "ip", "tuntap", "add", device.name, "mode", "tap")
    mode = flags(given.get("mode", 0) | (0x4000 if backend.header_size else 0), _TAP_FLAGS)
    code = f"open_tap({string(node)}, {string(device.name)}, {mode}, {backend.header_size})"
    TAPE.descriptors[int(backend.fd)] = TAPE.define(
        "wire" if device.name == "wire" else "tap",
        code,
        namespace=name_of(device.namespace),
        otherwise=code,
    )
    _taps.append(backend)
    return backend


@translates(Ring, "_set_up")
def _set_up(
    set_up: Callable[[], None], ring: Ring, backend: Backend, legacy: bool, poll: int
) -> None:
    quietly(set_up)
    if poll or ring._vring.available:
        TAPE.obstacle("needs a ring that is polled, or that starts at another index than 0")
    features = 0 if legacy else vhost.F_VERSION_1
    features |= vhost.F_EVENT_IDX if ring._event_index else 0
    features |= 0 if backend.header_size else vhost.F_VIRTIO_NET_HDR
    files = ", ".join(map(TAPE.fd, (ring.device.file, backend.fd, ring.device.kick)))
    area = TAPE.pointer(ring._area.address)
    code = f"start_queue({files}, {area}, {ring._vring.size}, {flags(features, _FEATURES)})"
    TAPE.names[ring] = TAPE.define("queue", code, type="struct vring *", otherwise=code)


@translates(Ring, "_place")
def _place(place: Callable[[], None], ring: Ring, batch: list[Sent]) -> None:
    quietly(place)
    for sent in batch:
        skip = ring._header_size
        if skip + ETHERNET_HEADER <= len(sent.pieces[0]):
            _write_headers(sent, sent.pieces[0].address, sent.pieces[0].address + skip)
            _write_payload(sent, skip + ETHERNET_HEADER, sent.data[ETHERNET_HEADER:])
        else:
            _write_payload(sent, 0, sent.frame.header.pack(skip) + sent.data)


def _write_payload(sent: Sent, skip: int, data: bytes) -> None:
    """Over the frame's pieces, from so many bytes into them."""
    for piece in sent.pieces:
        room = piece[skip:]
        structures.write(room.address, data[: len(room)])
        data, skip = data[len(room) :], max(skip - len(piece), 0)


def _write_headers(sent: Sent, virtio: int, ethernet: int) -> None:
    header, data = sent.frame.header, sent.data
    start, offset = header.checksum or (0, 0)
    fields = {"hdr_len": header.hdr_len, "gso_type": header.gso_type, "gso_size": header.gso_size}
    fields |= {"csum_start": start, "csum_offset": offset}
    flag_name = "VIRTIO_NET_HDR_F_NEEDS_CSUM" if header.checksum else "0"
    values = {("flags", "text"): flag_name} | {(name, ""): n for name, n in fields.items()}
    if (text := structures.initializer(values)) != "{}":
        TAPE.add(f"memcpy({TAPE.pointer(virtio)}, &(struct virtio_net_hdr){text}, 10)")
    ends = f'"{data[:6].hex(":")}", "{data[6:12].hex(":")}"'
    TAPE.add(f"ethernet({TAPE.pointer(ethernet)}, {ends}, 0x{data[12:14].hex()})")


@translates(Ring, "_segments")
def _post(describe: Callable[[], list[Segment]], ring: Ring, sent: Sent) -> list[Segment]:
    segments, frame = quietly(describe), sent.frame
    _rings[sent] = ring
    shift = segments[0].address - sent.pieces[0].address
    used = sum(len(each.pieces) + 1 for each, its_ring in _rings.items() if its_ring is ring)
    if frame.indirect or frame.flaw not in (None, Flaw.UNMAPPED) or used > ring._vring.size:
        TAPE.obstacle("needs indirect, malformed or reused descriptors")
    pieces = structures.vector([(each.address - shift, each.size) for each in segments])
    code = f"post({TAPE.names[ring]}, {len(segments)}, {pieces})"
    TAPE.names[sent] = TAPE.define("frame", code, otherwise=code)
    return segments


@translates(Ring, "_publish")
def _publish(publish: Callable[[], None], ring: Ring, _: int) -> None:
    quietly(publish)
    TAPE.add(f"must(eventfd_write({TAPE.fd(ring.device.kick)}, 1))")


def _times_returned(sent: Sent, times: int) -> Claim:
    ring = _rings[sent]
    left = f"times_returned({TAPE.names[ring]}, {TAPE.names[sent]})"
    return Claim(left, "==", str(times), _last_look.get(ring, TAPE.position))


def _keep_promises_of(ring: Ring) -> None:
    def never_returned(serial: str) -> Claim:
        return _times_returned(ring._ledger.sent[int(serial) - 1], 1)

    def too_many() -> Claim:
        queue = TAPE.names[ring]
        return Claim(f"{queue}->used->idx", "<=", f"{queue}->avail->idx")

    TAPE.keeping(
        (r"^vhost never returned frame (\d+)", never_returned, False),
        (r"^vhost returned \d+ descriptors, but had only", too_many, True),
    )


def _frames(ring: Ring, frames: list[Sent], *, out: bool) -> Listing:
    """Those that vhost has, or those that it has returned."""
    posted = [sent for sent, its_ring in _rings.items() if its_ring is ring]
    position = _last_look.get(ring, TAPE.position)

    def difference(got: Any, wanted: Any) -> Claim | None:
        if type(got) is type(wanted) is int and got == len(frames):
            count = len(posted) - wanted if out else wanted
            return Claim(f"{TAPE.names[ring]}->used->idx", "==", str(count), position)
        differing = (s for s in posted if got == frames and (s in got) != (s in wanted))
        claims = (_times_returned(sent, int((sent in wanted) != out)) for sent in differing)
        return next((dataclasses.replace(claim, position=position) for claim in claims), None)

    return Listing(frames, difference)


@translates(Ring, "outstanding", "write_off")
def _outstanding(look: Callable[[], list[Sent]], ring: Ring) -> list[Sent]:
    _keep_promises_of(ring)
    frames = quietly(look)
    TAPE.settle()
    _last_look[ring] = TAPE.position
    return _frames(ring, frames, out=True)


@translates(Ring, "wait_for")
def _wait_for(wait: Callable[[], None], ring: Ring, frames: Sequence[Sent]) -> None:
    _keep_promises_of(ring)
    missing = quietly(lambda: [sent for sent in frames if not (sent.returned or sent.written_off)])
    TAPE.waiting(wait, *(_times_returned(sent, 1) for sent in missing[-1:]))
    _last_look[ring] = TAPE.position


@translates(VhostHost, "shared")
def _shared(
    send: Callable[[], list[int]], _: VhostHost, ring: Ring, frames: Sequence[Frame]
) -> Any:
    earlier = len(_rings)
    positions = send()
    sent = list(_rings)[earlier:]
    # The look was the last step of the hold.
    position = max(at for at, step in enumerate(TAPE.steps) if "release_indefinite" in step.text)

    def difference(got: Any, wanted: Any) -> Claim | None:
        differing = (
            n for n in range(len(frames)) if got == positions and (n in got) != (n in wanted)
        )
        claims = (_times_returned(sent[n], int(n not in wanted)) for n in differing)
        return next((dataclasses.replace(claim, position=position) for claim in claims), None)

    return Listing(positions, difference)


@translates(VhostHost, "backs_off")
def _backs_off(_: object, host: VhostHost, ring: Ring) -> bool:
    positions: Any = host.shared(ring, [Frame(to=SINK)])
    shared = quietly(lambda: list(positions))
    return flag(not shared, quietly(lambda: positions.explain(shared, [] if shared else [0])))


@translates(VhostHost, "waits")
def _waits(look: Callable[[], bool], _: VhostHost, call: BackgroundCall) -> bool:
    waits = quietly(look)
    TAPE.settle()
    return flag(waits, ~returned(call))


@translates(Ring, "rewrite")
def _rewrite(rewrite: Callable[[], None], ring: Ring) -> None:
    frames = ring.outstanding()
    quietly(rewrite)
    for sent in quietly(lambda: list(frames)):
        _write_payload(sent, ring._header_size + ETHERNET_HEADER, sent.new_data[ETHERNET_HEADER:])


def _arrival(host: VhostHost, serial: object, field: str, operator: str, right: int) -> Claim:
    left = f"arrival({TAPE.fd(host.network.wire.fd)}, {serial}).{field}"
    return TAPE.claim(left, operator, right)


@translates(VhostHost, "arrived", "wire", "lost_before", "_read_wire")
def _read_wire(read: Callable[[], Any], host: VhostHost, *_: object) -> Any:
    def times(operator: str, count: int) -> Callable[[str], Claim]:
        return lambda serial: _arrival(host, serial, "times", operator, count)

    def size(serial: str, wanted: str) -> Claim:
        return _arrival(host, serial, "size", "==", int(wanted))

    TAPE.keeping(
        (r"^frame (\d+)[^(]* never reached the wire", times("==", 1), False),
        (r"^frame (\d+) reached the wire twice", times("<=", 1), False),
        (r"^frame (\d+) reached the wire, though", times("==", 0), False),
        (r"^frame (\d+) had (\d+) bytes and arrived with", size, False),
    )
    frames = quietly(read)
    TAPE.settle()
    return frames


@translates(VhostHost, "copied_bytes")
def _copied_bytes(_: object, host: VhostHost) -> list[int]:
    frames = host.arrived()
    sizes, position = quietly(host.copied_bytes), TAPE.position

    def difference(got: Any, wanted: Any) -> Claim | None:
        if got != sizes or len(wanted) != len(got):
            return None
        sent, have, want = next(
            each for each in zip(frames, got, wanted, strict=True) if each[1] != each[2]
        )
        offset = min(have, want)
        byte = (sent.data if offset < want else sent.new_data)[offset]
        claim = _arrival(host, sent.serial, f"data[{offset}]", "==", byte)
        return dataclasses.replace(claim, position=position)

    return Listing(sizes, difference)


# A rewrite must leave data that a line of C can write.
vhost_ledger._OTHER_BYTE = structures.ramp(256, 100)
watch(
    Sent,
    "returned",
    lambda sent, value: flag(value, _times_returned(sent, 1)) if sent in _rings else value,
)
watch(Ring, "returned", lambda ring, frames: _frames(ring, list(frames), out=False))
leave_out(VhostDevice, "queue_flush", "queue_read", "worker")
leave_out(VhostHost, "_uncounted")
leave_out(Network, "read_wire", "transmitted")
refuse(
    Ring, ["memory_table", "prepare", "receive"], "sets up more of vhost than its transmit queue"
)
