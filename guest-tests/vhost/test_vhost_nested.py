"""Both halves together: MSG_ZEROCOPY in a guest whose host is the kernel under test."""

import pytest

from zcbed.testing import ids
from zcbed.testing.vhost import GOODCOPY_LEN, on_and_off

pytestmark = pytest.mark.slow

UDP_HEADERS = 42


@on_and_off
def test_host_delays_a_nested_guest_only_with_zerocopy(boot_nested, zerocopy):
    """A hold in a vhost host delays its guest's notifications with zerocopy, and not without."""
    with boot_nested() as (vhost, sender):
        # Byte queue limits open only after a completion.
        sender.send(1)
        sender.completions()
        vhost.wire(1)

        buffers = [sender.buffer(1400) for _ in range(10)]
        early = [buffer.data for buffer in buffers]
        with vhost.hold():
            sender.send_each(buffers)
            # vhost copies a short frame and returns it at once, after all that it copied before.
            sender.send(1)
            completions = sender.completions(11)
            assert ids(completions) == ([11] if zerocopy else list(range(1, 12)))
            late = [buffer.rewrite() for buffer in buffers]
        completions += sender.completions()

        tails = [frame[UDP_HEADERS + 2 * GOODCOPY_LEN :] for frame in vhost.wire(12)[1:11]]
        assert tails == [data[2 * GOODCOPY_LEN :] for data in (late if zerocopy else early)]
        assert not any(completion.copied for completion in completions)
