"""Play a scenario for a reader: trace what prevented an effect, and keep the files."""

import re
from pathlib import Path

from zcbed.explain.causes import first_copy, was_pinned
from zcbed.explain.tracer import Tracer, Untraceable
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family
from zcbed.report.directory import write_file
from zcbed.repro.model import CaseResult, Report
from zcbed.repro.scenario import Case, Scenario, play
from zcbed.repro.text import describe_report
from zcbed.zerocopy.trial import Trial


def perform(
    scenario: Scenario, path: NetworkPath, family: Family, out: Path | None = None
) -> Report:
    for earlier in out.glob(f"{scenario.name}[.-]*") if out else ():
        if re.fullmatch(rf"{scenario.name}(\.json|\.txt|-\d+-(wire|guest)\.pcap)", earlier.name):
            earlier.unlink()
    with Trial(path.guest, path) as trial, scenario.setting(path):
        results = [
            play(case, trial, family, out / f"{scenario.name}-{number}" if out else None)
            for number, case in enumerate(scenario.cases, 1)
        ]
        pairs = zip(scenario.cases, results, strict=True)
        if prevented := [(c, r) for c, r in pairs if c.role == "experiment" and not r.effect]:
            _trace(prevented, trial, family)
    report = scenario.report(path, family, results)
    if out:
        write_file(out / f"{scenario.name}.json", report.model_dump_json(indent=1) + "\n")
        write_file(out / f"{scenario.name}.txt", describe_report(report) + "\n")
    return report


def _trace(prevented: list[tuple[Case, CaseResult]], trial: Trial, family: Family) -> None:
    """Play the cases again under kprobes, which the verdict thus never depends on."""
    try:
        tracer = Tracer(trial.guest)
    except Untraceable as missing:
        for _, result in prevented:
            result.prevented_by = f"cause unknown, since {missing}"
        return
    with tracer:
        for case, result in prevented:
            with tracer.recording() as events:
                play(case, trial, family)
            result.first_copy = first_copy(events)
            if result.first_copy:
                result.prevented_by = f"the payload was copied in {result.first_copy}"
            elif was_pinned(events):
                result.prevented_by = "the pages were pinned, and no probe saw a copy of them"
            else:
                result.prevented_by = "cause unknown, since no probe saw the send"
