"""Published figures, shown beside ours and never mixed with them."""

SEND_SIZE_SOURCE = "de Bruijn and Dumazet, sendmsg copy avoidance with MSG_ZEROCOPY, Figure 3"
SEND_SIZE = {
    4 << 10: (41, 79),
    16 << 10: (18, 67),
    64 << 10: (11, 64),
    256 << 10: (10, 63),
    1 << 20: (8, 61),
}
"""Zerocopy's cycles in percent of copying's, for the process and for the system; TCP, 10 Gbit/s."""

FUNCTIONS_SOURCE = "the same paper, Figure 4"
FUNCTIONS = {
    "copy": {"copy_user_generic_string": 0.7941, "tcp_sendmsg": 0.0327},
    "zerocopy": {"gup_pte_range": 0.3036, "__zerocopy_sg_from_iter": 0.1463},
}

MOVEMENT_SOURCE = "the report PA02: Network I/O Data Movement Cost Analysis"
MOVEMENT = {
    (64, 1): (0.126, 1.209, 0.261),
    (64, 8): (0.875, 7.769, 1.411),
    (512, 1): (1.082, 8.151, 2.073),
    (4096, 4): (47.51, 150.6, 54.20),
    (4096, 8): (78.72, 235.4, 78.73),
    (65536, 1): (62.97, 75.6, 63.04),
    (65536, 4): (233.2, 286.4, 231.4),
    (65536, 8): (170.4, 107.3, 78.70),
}
"""Gbit/s on loopback by size and threads, for eight sends, eight iovecs and zerocopy."""

NOTIFICATION_SOURCE = "Zhang and Lu, A New Lightweight Zero Copy Notification Mechanism in Linux"
NOTIFICATION = {
    ("tcp", "ipv4"): (7523, 8842),
    ("tcp", "ipv6"): (7706, 8735),
    ("udp", "ipv4"): (7489, 10072),
    ("udp", "ipv6"): (7304, 9380),
}
"""Megabytes sent in a fixed time, reading after every send and after every 32."""
NOTIFICATION_IN_SENDMSG = {
    ("tcp", "ipv4"): (8834, 9366),
    ("tcp", "ipv6"): (8993, 9477),
    ("udp", "ipv4"): (9053, 10108),
    ("udp", "ipv6"): (9228, 9385),
}
"""The same with SCM_ZC_NOTIFICATION in place of the error queue."""

SPLICE_PAIR_SOURCE = "the post that proposes bpf_sock_splice_pair()"
SPLICE_PAIR = {
    "lo": {"plain": 105.8, "ring": 235.1, "ring+poll": 713.0, "smc": 169.0},
    "veth-bridge": {"plain": 99.9, "ring": 233.9, "ring+poll": 704.9},
}
"""Thousands of request-responses of 1 KB in a second, on two adjacent CPUs of bare metal."""
SPLICE_PAIR_REMARKS = {
    ("lo", "request-response", 1): "about 10 with polling",
    ("lo", "stream", 4096): "about 1, at any size",
    ("veth-bridge", "stream", 4096): "up to 6",
}
"""The speed-ups that the post gives in words only."""
