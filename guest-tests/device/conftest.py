"""An Intel NIC takes seconds to find its link, so the default suite sets up one, once."""

import pytest

IN_EVERY_RUN = (
    "test_padding_is_no_part_of_the_senders_page[e1000e-udp-ipv4]",
    "test_device_reads_the_pages_until_it_returns_them[e1000e-tcp-ipv6-many]",
    "test_device_reads_the_pages_until_it_returns_them[e1000e-udp-ipv4-one]",
    "test_full_ring_keeps_room_for_the_largest_packet[e1000e-udp-ipv4-most]",
    # The last to run, since it spoils the path.
    "test_reset_frees_a_full_ring[e1000e-mtu_changed]",
)


def pytest_itemcollected(item):
    on_intel = item.name.partition("[")[2].startswith(("e1000", "igb"))
    if on_intel and item.name not in IN_EVERY_RUN:
        item.add_marker(pytest.mark.slow(unless_named=True))
