"""What `zcbed bench` leaves in its --out directory."""

import base64
import contextlib
import json
from datetime import datetime
from pathlib import Path

from zcbed.bench.gate import Gate
from zcbed.bench.model import BENCH_FILE, Measurement
from zcbed.bench.tables import as_csv, headline, tables
from zcbed.errors import ZcbedError
from zcbed.report.directory import write_file, write_page
from zcbed.report.overview import Overview
from zcbed.report.runset import load_runs


def write_measurement(out: Path, measurement: Measurement, gate: Gate | None) -> None:
    """If the directory holds a run of the suite, report.html shows both."""
    from zcbed.bench.plots import plots  # matplotlib takes a second to import.

    stored = json.dumps(measurement.model_dump(), indent=1, default=datetime.isoformat)
    write_file(out / BENCH_FILE, stored + "\n")
    write_file(out / "bench.csv", as_csv(measurement))
    drawn = plots(measurement)
    for name, svg in drawn.items():
        write_file(out / name, svg)
    overview = None
    with contextlib.suppress(ZcbedError):
        overview = Overview(load_runs(out))
    section = {
        "headline": headline(measurement),
        "notes": measurement.notes,
        "gate": gate,
        "tables": tables(measurement),
        "plots": {name: base64.b64encode(svg.encode()).decode() for name, svg in drawn.items()},
    }
    write_page(out, overview, bench=section)
