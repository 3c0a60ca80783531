"""What two CPUs can do at once to the list of an RDS socket's cookies."""

import socket

import pytest

from zcbed.testing import Out, Pointer, Struct, abi, parse_control
from zcbed.testing.interfaces import RdsFlow
from zcbed.testing.races import Operation, Step

pytestmark = pytest.mark.slow

ROOM = socket.CMSG_SPACE(4 + 4 * 8)


@pytest.mark.parametrize("pair", ["complete-complete", "complete-read", "read-read"])
def test_rds_cookies_come_and_go_on_two_cpus(cpu_hold, trial, pair):
    """Each cookie comes back once, though another CPU adds to its batch or takes that away."""
    rds, pool, names = RdsFlow(trial), trial.memory.buffer(3), pair.split("-")

    def step(name, control):
        if name == "complete":
            return Step("recvfrom", rds.receiver.fd, Out(1), 1, 0, None, None)
        header = Struct(abi.MSGHDR, 0, 0, 0, 0, Pointer(control), ROOM, 0)
        return Step("recvmsg", rds.socket.fd, header, socket.MSG_DONTWAIT)

    for turn in cpu_hold.within("rds_recvmsg"):
        with turn:
            pool.restore()
            for cookie in range(1 + names.count("complete")):
                rds.send(cookie, pool[cookie:][:1])
            rds.received()
            controls = [Out(ROOM), Out(ROOM)]
            steps = list(map(step, names, controls))
            turn.run(*map(Operation, names, steps))
            for name, done, control in zip(names, steps, controls, strict=True):
                if name == "complete":
                    assert done.status() == 1
                elif done.outcome() != "EAGAIN":
                    rds.ledger.read(parse_control(control.data))
            rds.cookies()
