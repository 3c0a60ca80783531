"""What every path owes: the right copied flag, and intact data."""

import pytest

from zcbed.testing import Completion


@pytest.mark.parametrize("segments", ["one", "many"])
def test_ee_code_follows_the_path(flow, check, segments):
    """ee_code says zerocopy or copied as the path demands, and the data arrives intact."""
    expected, buffer = flow.expected(segments), flow.shaped_buffer(segments, offset=100)
    if expected.result == "refused":
        assert flow.try_send(buffer) == "EIO", expected.reason
        check.equal(flow.stray_ids(), [], "the failed send used an id, and reported it")
        assert flow.received_so_far() == b""
        return
    flow.send(buffer)
    assert flow.completions() == [Completion(0, 0, expected.copied)], expected.reason
    assert flow.received() == buffer.data
