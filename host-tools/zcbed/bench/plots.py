"""A measurement as SVG plots."""

import io
import itertools
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zcbed.bench import papers
from zcbed.bench.catalog import LOCAL_PATHS, MOVEMENTS, PATTERNS, THREADED_LOOPBACK
from zcbed.bench.model import Measurement, Row
from zcbed.bench.tables import pairs, speed_ups

Plots = Iterator[tuple[str, Figure]]
Series = dict[str, list[tuple[int, float | None]]]


def plots(measurement: Measurement) -> dict[str, str]:
    """By file name."""
    draw = {
        "send-size": _send_size,
        "data-movement": _data_movement,
        "notification": _notification,
        "revert": _revert,
        "splice-pair": _splice_pair,
    }[measurement.benchmark]
    drawn = {}
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "zcbed", "font.size": 9}):
        for name, figure in draw(measurement):
            figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None})
            drawn[f"{name}.svg"] = svg.getvalue()
    return drawn


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(4.4 * count, 7), 3.2), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _lines(axes: Axes, title: str, x: str, y: str, series: Series) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    values = [value for points in series.values() for _, value in points]
    if not values or None in values:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "absent: this machine has no such counter", ha="center")
        return
    for (label, points), marker in zip(series.items(), itertools.cycle("os^D")):
        line = ":" if label.startswith("their") else "-"
        axes.plot(*zip(*points, strict=True), marker + line, label=label, markersize=4)
    ticks = sorted({tick for points in series.values() for tick, _ in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick >> 10}K" if tick % 1024 == 0 else str(tick) for tick in ticks])
    if all(values) and "%" not in y:
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def _bars(axes: Axes, y: str, labels: list[str], series: dict[str, list[float]]) -> None:
    for offset, hatch, (label, values) in zip((-0.2, 0.2), ("", "//"), series.items(), strict=True):
        places = [index + offset for index in range(len(labels))]
        axes.bar(places, values, 0.4, label=label, hatch=hatch)
    axes.set_xticks(range(len(labels)), labels)
    axes.set(ylabel=y)
    axes.legend(frameon=False)


def _send_size(measurement: Measurement) -> Plots:
    figure, panels = _panels(2)
    for axes, protocol in zip(panels, ("tcp", "udp"), strict=True):
        twins = pairs(measurement, path="closed", protocol=protocol)
        series: Series = {
            f"{cost}, {measurement.unit}": [
                (copy.case.size, 100 * getattr(shared, cost) / getattr(copy, cost))
                for copy, shared in twins
            ]
            for cost in ("sender", "system")
        }
        for index, cost in enumerate(("sender", "system") if protocol == "tcp" else ()):
            series[f"their {cost}, cycles"] = [(s, p[index]) for s, p in papers.SEND_SIZE.items()]
        _lines(axes, protocol.upper(), "bytes in a send", "zerocopy, in % of copy", series)
        axes.axhline(100, color="black", linewidth=0.7)
    yield "send-size", figure


def _data_movement(measurement: Measurement) -> Plots:
    timed = measurement.meter == "time"
    speed = "Gbit/s" if timed else "bytes for 1000 instructions"
    counted = all(row.cycles is not None for row in measurement.rows)

    def throughput(row: Row) -> float | None:
        return row.gigabits if timed else 1000 * row.case.size / row.system

    def cost_of_a_byte(row: Row) -> float:
        return (row.cycles or row.system) / row.case.size

    views: dict[str, tuple[str, str, Callable[[Row], float | None]]] = {
        "throughput-by-size": ("size", speed, throughput),
        "throughput-by-threads": ("threads", speed, throughput),
        "cache-misses": ("size", "cache misses for each message", lambda row: row.cache_misses),
        "cost-per-byte": (
            "size",
            f"{'cycles' if counted else measurement.unit} for each byte",
            cost_of_a_byte,
        ),
        "context-switches": ("threads", "switches for each message", lambda r: r.context_switches),
    }
    for name, (axis, y, value) in views.items():
        fixed = {"threads": 1} if axis == "size" else {"size": 4096}
        figure, panels = _panels(2)
        for axes, path in zip(panels, (THREADED_LOOPBACK, "closed"), strict=True):
            series: Series = {
                method: [
                    (getattr(row.case, axis), value(row))
                    for row in measurement.select(path=path, method=method, **fixed)
                ]
                for method in MOVEMENTS
            }
            title = f"{path}, {'1 thread' if axis == 'size' else '4096 bytes'}"
            _lines(axes, title, "bytes in a message" if axis == "size" else "threads", y, series)
        yield f"data-movement-{name}", figure


def _notification(measurement: Measurement) -> Plots:
    figure, (axes,) = _panels(1)
    queued = {n: measurement.select(channel="errqueue", interval=n) for n in (1, 32)}
    cases = [row.case for row in queued[1]]
    costs = {f"read every {n}": [row.read or 0 for row in rows] for n, rows in queued.items()}
    labels = [f"{case.path}\n{case.protocol}, {case.family}" for case in cases]
    _bars(axes, f"{measurement.unit} of reading, for each send", labels, costs)
    yield "notification", figure


def _revert(measurement: Measurement) -> Plots:
    figure, (axes,) = _panels(1)
    twins = {protocol: pairs(measurement, protocol=protocol) for protocol in ("tcp", "udp")}
    prices = {
        protocol.upper(): [shared.system - copy.system for copy, shared in rows]
        for protocol, rows in twins.items()
    }
    labels = [copy.case.path.replace("jumbo", "no revert") for copy, _ in twins["tcp"]]
    _bars(axes, f"{measurement.unit} more than a plain send", labels, prices)
    axes.axhline(0, color="black", linewidth=0.7)
    yield "revert", figure


def _splice_pair(measurement: Measurement) -> Plots:
    for pattern in PATTERNS if any(row.case.method != "plain" for row in measurement.rows) else ():
        figure, panels = _panels(2)
        for axes, path in zip(panels, LOCAL_PATHS, strict=True):
            ratios = speed_ups(measurement, path, pattern)
            series: Series = {
                name: [(size, 100 * ratio) for size, ratio in by_size.items()]
                for name, by_size in ratios.items()
            }
            y = f"speed in % of plain TCP, by {measurement.unit}"
            _lines(axes, f"{pattern}, {path}", "bytes in a message", y, series)
            axes.axhline(100, color="black", linewidth=0.7)
        yield f"splice-pair-{pattern}", figure
