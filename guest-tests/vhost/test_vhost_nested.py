"""Both halves together: MSG_ZEROCOPY in a guest whose host is the kernel under test."""

import pytest

from zcbed.testing import ids
from zcbed.testing.vhost import GOODCOPY_LEN, on_and_off

pytestmark = pytest.mark.slow

UDP_HEADERS = 42
# virtqueue_enable_cb_delayed() is sure to notice returned frames only once they are three quarters
# of those in the ring.
SHORT_FRAMES = 40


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
            sender.send_each([1] * SHORT_FRAMES)
            completions = sender.completions(11)
            early_ids = [id_ for id_ in ids(completions) if id_ <= 11]
            assert early_ids == ([11] if zerocopy else list(range(1, 12)))
            late = [buffer.rewrite() for buffer in buffers]
        completions += sender.completions()

        frames = vhost.wire(11 + SHORT_FRAMES)
        tails = [frame[UDP_HEADERS + 2 * GOODCOPY_LEN :] for frame in frames[1:11]]
        assert tails == [data[2 * GOODCOPY_LEN :] for data in (late if zerocopy else early)]
        assert not any(completion.copied for completion in completions)
