"""Sockets that a completion keeps alive, where no path counts them."""

from zcbed.zerocopy.memory import Memory


def await_freed(memory: Memory, in_use_before: int) -> None:
    """Wait for the closed sockets of the initial namespace, but for those of lost sends."""
    guest, most = memory.guest, in_use_before + len(memory.lost_sends)
    guest.patience.until(
        lambda: guest.initial_namespace.sockets_in_use() <= most, "a closed socket is never freed"
    )
