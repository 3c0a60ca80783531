"""Play a scenario for a reader: trace what prevented an effect, and keep the files."""

import re
from pathlib import Path

from zcbed.explain.causes import first_copy, was_pinned
from zcbed.explain.tracer import Tracer, Untraceable
from zcbed.net.path import NetworkPath
from zcbed.net.topology import Family
from zcbed.net.wire import write_pcap
from zcbed.report.directory import write_file
from zcbed.repro.model import CaseResult, Report
from zcbed.repro.scenario import Case, Played, Scenario, play
from zcbed.repro.text import describe_report
from zcbed.zerocopy.trial import Trial


def perform(
    scenario: Scenario, path: NetworkPath, family: Family, out: Path | None = None
) -> Report:
    for earlier in out.glob(f"{scenario.name}[.-]*") if out else ():
        if re.fullmatch(rf"{scenario.name}(\.json|\.txt|-\d+-(wire|guest)\.pcap)", earlier.name):
            earlier.unlink()
    with Trial(path.guest, path) as trial, scenario.setting(path):
        played = [play(case, trial, family) for case in scenario.cases]
        results = [result for result, _, _ in played]
        prevented = [
            (case, result)
            for case, result in zip(scenario.cases, results, strict=True)
            if case.role == "experiment" and not result.effect
        ]
        if prevented:
            _trace(prevented, trial, family)
    report = scenario.report(path, family, results)
    if out:
        for number, case in enumerate(played, 1):
            _write_pcaps(out, f"{scenario.name}-{number}", case)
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


def _write_pcaps(out: Path, stem: str, played: Played) -> None:
    names = played.result.pcaps
    names.append(f"{stem}-wire.pcap")
    write_pcap(out / names[-1], played.wire)
    if played.capture:
        names.append(f"{stem}-guest.pcap")
        (out / names[-1]).write_bytes(played.capture)
