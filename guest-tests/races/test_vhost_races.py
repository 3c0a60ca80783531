"""What two CPUs can do at once to one transmit ring of vhost-net.

After each turn every descriptor is back once, with an interrupt and without a further kick, none
came back while its frame was held, and the count of pending frames is where it began.
"""

import pytest

from zcbed.testing.races import Operation
from zcbed.testing.vhost import Flaw, Frame, only

pytestmark = pytest.mark.slow

copies = pytest.mark.parametrize("copied", [False, True], ids=["freed", "copied"])


@pytest.mark.parametrize("parked", [False, True], ids=["passing", "parked"])
@pytest.mark.parametrize("completed", [1, 2])
def test_worker_meets_a_completion(cpu_hold, vring, parked, completed):
    """The worker may fill and publish slots while another CPU marks earlier ones done."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(completed), vring.transmit(parked=parked))


@only("tap")
def test_worker_meets_the_end_of_its_own_frame(cpu_hold, vring):
    """A frame may be freed on another CPU before the worker's sendmsg has returned."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.hold_frames(), vring.transmit())


@only("tap")
@copies
def test_completion_meets_a_worker_that_looks(cpu_hold, vring, copied):
    """A frame that is done just as the worker finds nothing to return is still returned."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(copied=copied), vring.kick())


@only("tap")
@copies
def test_completion_meets_a_refused_frame(cpu_hold, vhost, vring, copied):
    """The worker may give up on one frame while another CPU completes the one before."""
    # A worker that never gives up would keep its CPU for good, once it is in a race.
    ring = vhost.ring()
    ring.send(Frame(flaw=Flaw.UNMAPPED))
    assert not ring.write_off(), "vhost keeps a frame that it cannot read"
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(copied=copied), vring.failed_transmit())


@only("tap")
def test_completion_makes_room_for_a_frame_that_is_retried(cpu_hold, vhost, vring):
    """A frame that meets a full send buffer is sent once another CPU has freed the one before."""
    vhost.backend.set_send_buffer(1000)
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(), vring.transmit())


@only("tap")
def test_completion_leaves_a_held_frame_pending(cpu_hold, vring):
    """The worker returns only the frames that are done, also if more become so as it looks."""
    for turn in cpu_hold:
        with turn, vring:
            completion = vring.complete(2)
            vring.park()
            turn.run(completion, vring.kick())


@only("tap")
def test_two_frames_complete_at_once(cpu_hold, vring):
    """Whichever of two CPUs completes the last frame wakes the worker."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(), vring.complete(copied=True))


@only("tap")
def test_copy_into_a_tap_meets_its_reader(cpu_hold, vring):
    """A tap's reader gets a frame only once that has been copied."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(copied=True), vring.read_wire())


@only("tap")
def test_frame_posted_as_the_worker_stops_is_sent(cpu_hold, vring):
    """A frame that is posted while kicks are off is seen by the worker before it sleeps."""
    for turn in cpu_hold.within(swap=False):
        with turn, vring:
            turn.run(vring.transmit(), vring.post())


@only("tap")
@pytest.mark.parametrize("event_index", [False, True], ids=["flags", "event-index"])
def test_worker_that_goes_on_for_a_late_frame_asks_for_kicks(cpu_hold, vring, event_index):
    """The worker sends a frame that slips in as it stops, and hears of the one after that."""
    vring.event_index = event_index
    for turn in cpu_hold.within(swap=False):
        with turn, vring:
            # It is copied, since a completion would wake the worker once more.
            turn.run(vring.transmit(), vring.post(size=60))
            vring.send()


@only("tap")
@pytest.mark.parametrize("change", ["flush", "remove_backend", "swap_backend"])
def test_change_of_the_device_meets_a_completion(cpu_hold, vring, change):
    """An ioctl that waits for the last frame is woken by it, and frees nothing under it."""
    for turn in cpu_hold:
        with turn, vring:
            turn.run(vring.complete(), getattr(vring, change)())


@only("tap")
@pytest.mark.parametrize("change", ["flush", "remove_backend", "close"])
def test_change_of_the_device_meets_the_worker(cpu_hold, vring, change):
    """The backend may go, or the device be flushed, while the worker sends."""
    for turn in cpu_hold:
        with turn, vring:
            changing = getattr(vring, change)()
            changing.threads = ()
            turn.run(changing, vring.transmit())


@only("tap")
@pytest.mark.parametrize("change", ["flush", "remove_backend", "swap_backend"])
def test_frame_that_outlasts_a_change_stays_counted(cpu_hold, vring, change):
    """A frame that the worker sends during an ioctl is waited for, or is pending afterwards."""
    for turn in cpu_hold.within(swap=False):
        with turn, vring:
            turn.run(*vring.transmit_beyond(getattr(vring, change)()))


@only("tap")
@pytest.mark.parametrize("change", ["flush", "remove_backend", "swap_backend"])
def test_ioctl_and_worker_return_a_done_frame_once(cpu_hold, vring, change):
    """An ioctl that finds a frame done does not return it along with the worker."""
    for turn in cpu_hold:
        with turn, vring:
            steps = *vring.complete().steps, *getattr(vring, change)().steps
            turn.run(Operation(change, *steps), vring.transmit())


# Last, since released kernels crash here, and the next test would need a new guest.
@only("tap")
@pytest.mark.parametrize("held", ["close", "completion"])
def test_close_of_the_device_meets_a_completion(cpu_hold, vring, held):
    """Closing the device frees nothing that the last frame's callback still uses."""
    # A test for each side, since a crash on one would hide the other.
    for turn in cpu_hold.within(swap=False):
        with turn, vring:
            operations = vring.complete(), vring.close()
            turn.run(*(operations if held == "completion" else reversed(operations)))
