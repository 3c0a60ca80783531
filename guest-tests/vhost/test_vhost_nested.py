"""Both halves together: MSG_ZEROCOPY in a guest whose host is the kernel under test."""

import pytest

from zcbed.testing import ids
from zcbed.vhost.testing import GOODCOPY_LEN, on_and_off

pytestmark = pytest.mark.slow


@on_and_off
def test_host_delays_a_nested_guest_only_with_zerocopy(boot_nested, zerocopy, check):
    """A hold in a vhost host delays its guest's notifications with zerocopy, and not without."""
    with boot_nested() as nested:
        sender = nested.sender()
        # Byte queue limits open only after a completion.
        sender.send(1)
        sender.completions()
        nested.received(1)

        buffers = [sender.buffer(1400) for _ in range(10)]
        early = [buffer.data for buffer in buffers]
        with nested.hold():
            sender.send_each(buffers)
            # vhost copies a short frame and returns it at once, after all that it copied before.
            sender.send(1)
            completions = sender.completions(11)
            assert ids(completions) == ([11] if zerocopy else list(range(1, 12)))
            late = [buffer.rewrite() for buffer in buffers]
        completions += sender.completions()

        tails = [payload[2 * GOODCOPY_LEN :] for payload in nested.received(11)[:10]]
        assert tails == [data[2 * GOODCOPY_LEN :] for data in (late if zerocopy else early)]
        assert not any(completion.copied for completion in completions)
        sender.audit(check)
