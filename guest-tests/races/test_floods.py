"""Two threads that nothing orders. Few races show so, but none is ruled out by design."""

import pytest

from zcbed.testing import on
from zcbed.testing.races import RacedSocket

# Even if no send of a round completes, all of them fit into the option memory.
ROUNDS, SENDS = 4, 50


@on("mirror.toml", family="ipv4")
@pytest.mark.parametrize("completions", ["local", "steered"])
def test_two_threads_flood_one_socket(cpus, stage, completions):
    """Two CPUs that send and read at once get each id once, wherever the packets end."""
    if completions == "steered":
        stage.steer_arrivals(cpu=0)
    for _ in range(ROUNDS):
        with RacedSocket(stage) as sock:
            cpus.run(sock.flood(SENDS), sock.flood(SENDS))
