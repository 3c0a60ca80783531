"""What one CPU does in a race: a list of calls that the agent makes without the host."""

import functools
from collections.abc import Callable, Sequence

from zcbed.errors import ZcbedError
from zcbed.guest.arguments import Argument, Pointer, Struct
from zcbed.guest.process import Call, Process, outcome_of

_ARGUMENTS = 6
_STEP = "q6Qq"
_HEADER_WORDS, _STEP_WORDS = 2, 8


class Step:
    """One call, with the arguments of `Process.call`."""

    def __init__(self, name: str, *arguments: Argument) -> None:
        self.name = name
        self.arguments = arguments
        self.source: Callable[[], int] | None = None

    def post(self, process: Process) -> None:
        """Queue the call outside any race."""
        self.source = process.post(self.name, *self.arguments).status

    def status(self) -> int:
        """Wait for the result, which is minus the errno if the call failed."""
        if self.source is None:
            raise ZcbedError(f"the step {self.name} was part of no race")
        return self.source()

    def outcome(self) -> str:
        """Wait for the result, and return "ok" or the name of the errno."""
        return outcome_of(self.status())


class Operation:
    def __init__(self, name: str, *steps: Step, threads: Sequence[int] = ()) -> None:
        """`threads` do the operation's work in the kernel, and are moved to its CPU."""
        self.name = name
        self.steps = steps
        self.threads = threads
        self._packed = Struct("")
        self._call: Call | None = None

    def seconds(self) -> float:
        """Wait for the race, and return how long the operation took by the guest's clock."""
        return self._word(1) / 1e9

    def pack(self, process: Process) -> Struct:
        """A struct operation of vm/agent/race.c."""
        fields: list[object] = [len(self.steps), 0]
        for step in self.steps:
            if step.name not in process.channel.call_numbers:
                raise ZcbedError(f"unknown system call '{step.name}'")
            unused = [0] * (_ARGUMENTS - len(step.arguments))
            number = process.channel.call_numbers[step.name]
            fields += [number, *map(Pointer, step.arguments), *unused, 0]
        self._packed = Struct("qq" + _STEP * len(self.steps), *fields)
        return self._packed

    def await_in(self, call: Call) -> None:
        """Take the results from the call that performs the packed operation."""
        self._call = call
        for number, step in enumerate(self.steps, 1):
            last_word = _HEADER_WORDS + _STEP_WORDS * number - 1
            step.source = functools.partial(self._word, last_word)

    def _word(self, index: int) -> int:
        if self._call is None:
            raise ZcbedError(f"the operation {self.name} was part of no race")
        self._call.status()
        return int.from_bytes(self._packed.data[8 * index :][:8], "little", signed=True)
