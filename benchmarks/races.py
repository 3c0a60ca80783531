"""The races on Debian's 6.12, from the start of the command to its exit."""

import functools

from harness import Figure, Sample, zcbed

KERNEL = ("--kernel", "debian:6.12", "--accel", "tcg")


def short_part() -> Sample:
    """Alone, and so with a start-up that the whole suite shares."""
    return zcbed("run", *KERNEL, "races")


def one_function() -> Sample:
    return zcbed("race", *KERNEL, "--function", "sock_dequeue_err_skb")


def every_race() -> Sample:
    return zcbed("race", *KERNEL)


# The symbols are cached for each set of modules that a race meets.
warm_cache = functools.cache(one_function)

FIGURES = [
    Figure("race-part", "the default suite's part with two CPUs", 0.5, short_part, short_part),
    Figure("race-function", "zcbed race --function", 1.5, one_function, warm_cache),
    Figure("race", "zcbed race", 15, every_race, warm_cache),
]
