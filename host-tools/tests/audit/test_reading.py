"""Reading a wire and a program's file, whatever they hold."""

import shutil
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zcbed.audit.elf import read_elf
from zcbed.audit.events import Observation, Send
from zcbed.audit.witness import bytes_on_wire
from zcbed.net.addresses import PEER, SENDER
from zcbed.net.wire import Frame, load_scapy

seeded = settings(
    derandomize=True, max_examples=30, deadline=None, suppress_health_check=list(HealthCheck)
)
payloads = st.lists(st.binary(min_size=1, max_size=200), min_size=1, max_size=4)
PORT = 40000


def carrying(layer, ipv6, source=SENDER):
    from scapy.layers.inet import IP
    from scapy.layers.inet6 import IPv6

    return (IPv6(src=source.ipv6) if ipv6 else IP(src=source.ipv4)) / layer


def framed(packets):
    ether = load_scapy()(src=SENDER.mac, dst=PEER.mac)
    return [Frame(0, bytes(ether / packet).ljust(60, b"\0")) for packet in packets]


def observed(protocol, sent):
    seen = Observation()
    for number, data in enumerate(sent):
        size = len(data)
        seen.departures.append(Send(number, "send", 0, 1, protocol, size, 0, 0, size, PORT))
    return seen


def check_each_is_found(frames, seen, sent):
    for send, data in zip(seen.departures, sent, strict=True):
        span = range(len(data) // 3, len(data))
        assert bytes_on_wire(frames, seen, send, span) == data[span.start :]


@seeded
@given(payloads, st.integers(20, 300), st.integers(2**32 - 400, 2**32 - 1), st.booleans())
def test_a_send_is_found_however_tcp_cuts_the_stream(sent, step, first, ipv6):
    from scapy.layers.inet import TCP

    stream, layers = b"".join(sent), [TCP(sport=PORT, dport=7009, flags="S", seq=first)]
    for at in range(0, len(stream), step):
        header = TCP(sport=PORT, dport=7009, flags="A", seq=(first + 1 + at) % 2**32)
        layers += [header / stream[at : at + step]] * 2  # With its retransmission.
    answer = carrying(TCP(sport=PORT, dport=7009, flags="S") / b"answer", ipv6, PEER)
    packets = [carrying(layer, ipv6) for layer in layers]
    check_each_is_found(framed([packets[0], answer, *packets[1:]]), observed("TCP", sent), sent)


@seeded
@given(payloads, st.integers(9, 30), st.booleans())
def test_a_datagram_is_found_in_its_fragments_unless_others_are_unaccounted(sent, eighths, ipv6):
    from scapy.layers.inet import UDP, fragment
    from scapy.layers.inet6 import fragment6

    whole = [carrying(UDP(sport=PORT, dport=53) / data, ipv6) for data in sent]
    cut = fragment6 if ipv6 else fragment
    frames = framed(part for packet in whole for part in cut(packet, 8 * eighths))
    seen = observed("UDP", sent)
    check_each_is_found(frames, seen, sent)
    assert not bytes_on_wire(framed(whole[:1]) + frames, seen, seen.departures[0], range(1))


@seeded
@given(st.lists(st.tuples(st.integers(16, 400), st.integers(0, 255))), st.integers(0, 1000))
def test_a_damaged_program_is_read_without_a_failure(tmp_path, damage, size):
    content = bytearray(Path(shutil.which("true")).read_bytes()[:1000])
    for offset, value in damage:
        content[offset] = value
    (tmp_path / "program").write_bytes(content[:size])
    elf = read_elf(tmp_path / "program")
    assert elf is None or (size >= 64 and elf.machine)
