"""The scenarios by name."""

from zcbed.errors import unknown_name
from zcbed.repro.checksum import CHECKSUM
from zcbed.repro.retransmit import IPSEC, RETRANSMIT
from zcbed.repro.rewrite import FILTER, REWRITE
from zcbed.repro.scenario import Scenario
from zcbed.repro.tcpdump import CLONE, ELSEWHERE, MISMATCH, STALLED

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        *(REWRITE, FILTER, CHECKSUM, RETRANSMIT, IPSEC),
        *(CLONE, MISMATCH, STALLED, ELSEWHERE),
    )
}


def find_scenario(name: str) -> Scenario:
    if (scenario := SCENARIOS.get(name.strip().lower())) is None:
        raise unknown_name("scenario", name, SCENARIOS)
    return scenario
