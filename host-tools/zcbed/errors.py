"""The ways a test can end other than by passing."""

import difflib
import re
from collections.abc import Iterable


class ZcbedError(Exception):
    """Bad input or a broken environment: no verdict on the kernel. Exit status 2."""


class KernelFailure(AssertionError):
    """The kernel under test broke a promise, crashed or hung. Exit status 1."""


class RaceFailure(KernelFailure):
    """Its message holds no offset, so that it is the same in a kernel whose code has moved."""

    interleaving: str


class Leak(KernelFailure):
    """It has kept something for good."""


class MissingFeature(Exception):
    """The kernel under test was built without something that a test needs: a skip."""


WAITED = re.compile(r"\(waited [\d.]+ s\)")
"""How a failure ends if it is that something did not happen."""


def without_numbers(message: str) -> str:
    return re.sub(r"[\d,. -]+", " ", message)


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> ZcbedError:
    """Describe a misspelt name, with the nearest valid one or else all of them."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(name.lower(), valid, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(valid)}"
    return ZcbedError(f"unknown {kind} '{name}'; {hint}")
