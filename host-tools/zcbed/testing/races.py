"""What a test with two CPUs imports. docs/races.md describes it."""

from zcbed.race.operation import Operation, Step
from zcbed.race.sockets import RacedSocket
from zcbed.race.uring import RacedRing, SharedRing

__all__ = [
    "Operation",
    "RacedRing",
    "RacedSocket",
    "SharedRing",
    "Step",
]
