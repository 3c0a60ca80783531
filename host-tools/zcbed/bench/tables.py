"""A measurement as tables, which the terminal and report.html both show."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zcbed.bench import papers
from zcbed.bench.catalog import LOCAL_PATHS, MOVEMENTS, PATTERNS, THREADED_LOOPBACK, TRANSPORTS
from zcbed.bench.model import Case, Measurement, Row
from zcbed.report.text import aligned, printable

ABSENT = "absent"


class Table(NamedTuple):
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]


def headline(measurement: Measurement) -> str:
    kernel, machine = measurement.kernel, measurement.machine
    meter = "instructions under icount, which are not cycles"
    if measurement.meter == "time":
        meter = f"time on {'KVM' if machine.accel == 'kvm' else 'an emulated CPU'}"
    patches = "".join(f" + {title}" for title in kernel.patches)
    return f"{measurement.benchmark} on {kernel.release}{patches}; meter: {meter}"


def tables(measurement: Measurement) -> list[Table]:
    summaries = {
        "send-size": _send_size,
        "data-movement": _data_movement,
        "notification": _notification,
        "revert": _revert,
        "splice-pair": _splice_pair,
    }
    found = [_rows(measurement), *summaries[measurement.benchmark](measurement)]
    return [table for table in found if table.rows]


def describe_measurement(measurement: Measurement) -> str:
    lines = [headline(measurement)]
    for table in tables(measurement):
        lines += ["", f"{table.title}:", *aligned([table.head, *table.rows])]
    if measurement.notes:
        lines += ["", *(f"note: {note}" for note in measurement.notes)]
    return printable("\n".join(lines))


def as_csv(measurement: Measurement) -> str:
    """An empty field is a figure that is absent."""
    text = io.StringIO()
    costs = [name for name in Row.model_fields if name != "case"]
    writer = csv.DictWriter(text, ["benchmark", "meter", "unit", *Case.model_fields, *costs])
    writer.writeheader()
    labels = {"benchmark": measurement.benchmark, "meter": measurement.meter}
    for row in measurement.rows:
        fields = row.case.model_dump() | row.model_dump(exclude={"case"}) | {"ranges": _ranges(row)}
        writer.writerow(labels | {"unit": measurement.unit} | fields)
    return text.getvalue()


def pairs(measurement: Measurement, **wanted: object) -> list[tuple[Row, Row]]:
    """Each copying row with its zerocopy twin."""
    sides = (measurement.select(method=method, **wanted) for method in ("copy", "zerocopy"))
    return list(zip(*sides, strict=True))


def break_even(savings: Sequence[tuple[int, float]]) -> str:
    """From which size on zerocopy always saves, given what it saves at each size."""
    if savings[-1][1] <= 0:
        return f"not up to {savings[-1][0]}"
    for (high, gain), (low, loss) in itertools.pairwise(reversed(savings)):
        if loss <= 0:
            return f"{low + (high - low) * -loss / (gain - loss):.0f}"
    return f"below {savings[0][0]}"


def _rows(measurement: Measurement) -> Table:
    timed = measurement.meter == "time"
    head = ["row", "send", "peer", "read", "sender", "system", "spread", "zerocopy", "switches"]
    head += ["Gbit/s", "cycles", "cache misses"] if timed else ["gated"]

    def cells(row: Row) -> list[str]:
        costs = (row.send, row.peer, row.read, row.sender, row.system)
        shown = [row.case.name, *("-" if cost is None else f"{cost:.0f}" for cost in costs)]
        shown += [f"{row.spread:.1%}", f"{row.zerocopy_share:.0%}", f"{row.context_switches:.2f}"]
        if not timed:
            return [*shown, "yes" if row.gated else "no"]
        counters = (ABSENT if n is None else f"{n:.0f}" for n in (row.cycles, row.cache_misses))
        return [*shown, f"{row.gigabits:.3f}", *counters]

    return Table(f"Each message, in {measurement.unit}", head, list(map(cells, measurement.rows)))


def _send_size(measurement: Measurement) -> Iterator[Table]:
    rows, even = [], []
    for protocol in ("tcp", "udp"):
        twins = pairs(measurement, path="closed", protocol=protocol)
        for copy, shared in twins:
            theirs = papers.SEND_SIZE.get(copy.case.size) if protocol == "tcp" else None
            ours = f"{shared.sender / copy.sender:.0%}", f"{shared.system / copy.system:.0%}"
            quoted = [f"{percent}%" for percent in theirs] if theirs else ["-", "-"]
            rows.append([protocol, str(copy.case.size), *ours, *quoted])
        savings = (
            [(a.case.size, getattr(a, cost) - getattr(b, cost)) for a, b in twins]
            for cost in ("sender", "system")
        )
        even += [[protocol, *map(break_even, savings)]] if twins else []
    yield Table(
        f"Zerocopy against copy, in {measurement.unit}; "
        f"theirs in cycles ({papers.SEND_SIZE_SOURCE})",
        ["", "bytes", "sender", "system", "their sender", "their system"],
        rows,
    )
    yield Table(f"Break-even size in bytes, by {measurement.unit}", ["", "sender", "system"], even)
    for method, shares in measurement.functions.items():
        columns = itertools.zip_longest(
            *(
                [f"{share:.1%} {name}" for name, share in top.items()]
                for top in (shares, papers.FUNCTIONS[method])
            ),
            fillvalue="",
        )
        head = [f"ours, of {measurement.unit}", f"theirs, of cycles ({papers.FUNCTIONS_SOURCE})"]
        yield Table(f"Top kernel functions at 1 MiB, {method}", head, list(columns))


def _data_movement(measurement: Measurement) -> Iterator[Table]:
    rows = []
    for (size, threads), (first, *others) in papers.MOVEMENT.items():
        if ours := measurement.select(path=THREADED_LOOPBACK, size=size, threads=threads):
            speeds = [row.gigabits or 1 / row.system for row in ours]
            ratios = [speed / speeds[0] for speed in speeds[1:]] + [n / first for n in others]
            rows.append([str(size), str(threads), *(f"{ratio:.2f}" for ratio in ratios)])
    yield Table(
        f"Speed on loopback against 8 sends, by {measurement.unit}; "
        f"theirs by Gbit/s ({papers.MOVEMENT_SOURCE})",
        ["bytes", "threads", *MOVEMENTS[1:], *(f"their {name}" for name in MOVEMENTS[1:])],
        rows,
    )


def _notification(measurement: Measurement) -> Iterator[Table]:
    rows = []
    queued = (measurement.select(channel="errqueue", interval=n) for n in (1, 32))
    for each, batched in zip(*queued, strict=True):
        case = each.case
        theirs = papers.NOTIFICATION[case.protocol, case.family]
        gains = f"{each.system / batched.system - 1:+.0%}", f"{theirs[1] / theirs[0] - 1:+.0%}"
        place = f"{case.path}, {case.protocol}, {case.family}"
        rows.append([place, _ranges(each), _ranges(batched), *gains])
    yield Table(
        f"Reading after every 32 sends, not after each. The gain is in messages for the same "
        f"{measurement.unit}; theirs in throughput ({papers.NOTIFICATION_SOURCE})",
        ["", "ranges at 1 (count x ids)", "ranges at 32", "gain", "their gain"],
        rows,
    )
    for column, interval in enumerate((1, 32)):
        rows = []
        for inline in measurement.select(channel="inline", interval=interval):
            case = inline.case
            others = case.model_dump(exclude={"channel"})
            (queue, _, address), flow = measurement.select(**others), (case.protocol, case.family)
            old, new = (
                papers.NOTIFICATION[flow][column],
                papers.NOTIFICATION_IN_SENDMSG[flow][column],
            )
            costs = [f"{row.system:.0f}" for row in (queue, inline, address)]
            ours = [f"{queue.system / row.system - 1:+.1%}" for row in (inline, address)]
            quoted = [str(old), str(new), f"{new / old - 1:+.1%}"]
            rows.append([", ".join((case.path, *flow)), *costs, *ours, *quoted])
        yield Table(
            f"SCM_ZC_NOTIFICATION at interval {interval}, in {measurement.unit} for each message; "
            "theirs in megabytes sent on loopback",
            [
                *("", "error queue", "inline", "address", "inline gain", "address gain"),
                *("their error queue", "their inline", "their gain"),
            ],
            rows,
        )


def speed_ups(measurement: Measurement, path: str, pattern: str) -> dict[str, dict[int, float]]:
    """By transport and size, against plain TCP."""
    rows = measurement.select(path=path, pattern=pattern)
    plain = {row.case.size: row.system for row in rows if row.case.method == "plain"}
    found: dict[str, dict[int, float]] = {}
    for row in rows:
        if row.case.method != "plain":
            found.setdefault(row.case.method, {})[row.case.size] = plain[row.case.size] / row.system
    return found


def _splice_pair(measurement: Measurement) -> Iterator[Table]:
    for path, pattern in itertools.product(LOCAL_PATHS, PATTERNS):
        ours, rows = speed_ups(measurement, path, pattern), []
        measured = [name for name in TRANSPORTS if name in ours]
        for plain in measurement.select(path=path, pattern=pattern, method="plain"):
            size, quoted = plain.case.size, papers.SPLICE_PAIR[path]
            theirs = papers.SPLICE_PAIR_REMARKS.get((path, pattern, size), "-")
            if (pattern, size) == ("request-response", 1024):
                theirs = ", ".join(
                    f"{quoted[name] / quoted['plain']:.1f} {name}"
                    for name in TRANSPORTS[1:]
                    if name in quoted
                )
            same = measurement.select(path=path, pattern=pattern, size=size)
            paired = [row for row in same if row.case.method in ("direct", "ring")]
            share = f"{1 - (paired[0].tcp_share or 0):.0%}" if paired else "-"
            ratios = (f"{ours[name][size]:.2f}" for name in measured)
            rows.append([str(size), f"{plain.system:.0f}", *ratios, share, theirs])
        yield Table(
            f"Speed against plain TCP, {pattern} on {path}, by {measurement.unit}; "
            f"theirs on bare metal ({papers.SPLICE_PAIR_SOURCE})",
            ["bytes", f"plain, {measurement.unit}", *measured, "bytes past TCP", "theirs"],
            rows,
        )


def _revert(measurement: Measurement) -> Iterator[Table]:
    rows = [
        [
            *(copy.case.path.replace("jumbo", "jumbo (no revert)"), copy.case.protocol),
            *(f"{copy.system:.0f}", f"{shared.system:.0f}", f"{shared.system - copy.system:+.0f}"),
            f"{shared.system / copy.system:.0%}",
        ]
        for copy, shared in pairs(measurement)
    ]
    head = ["path", "", "plain", "MSG_ZEROCOPY", "price", "ratio"]
    yield Table(
        f"The flag against a plain send on the same path, in {measurement.unit}", head, rows
    )


def _ranges(row: Row) -> str:
    return " ".join(f"{count}x{length}" for length, count in row.ranges.items())
