"""JUnit XML."""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

from zcbed.report.model import Result, Run
from zcbed.report.runset import RunSet
from zcbed.report.text import describe_failure, printable

_ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped", "known": "skipped"}


def junit_xml(results: RunSet) -> Iterator[str]:
    yield "<?xml version='1.0' encoding='utf-8'?>\n<testsuites>\n"
    for name, run in results.runs.items():
        yield _opening("zcbed" if results.plain else name, run)
        yield _serialized(_properties(run))
        # CI systems take two cases with one class and name for the same test.
        prefix = "" if results.plain else f"{printable(name)}/"
        yield from (_serialized(_case(result, prefix)) for result in run.tests)
        yield "</testsuite>\n"
    if gaps := results.gaps():
        # A viewer that sees only this file must not show it green.
        missing = results.matrix and results.matrix.missing
        name = "matrix::all_shards_reported" if missing else "run::all_tests_reported"
        gap = Result(id=name, outcome="error", message=gaps[0])
        yield '<testsuite name="zcbed" tests="1" failures="0" errors="1" skipped="0">\n'
        yield f"{_serialized(_case(gap, ''))}</testsuite>\n"
    yield "</testsuites>\n"


def _opening(name: str, run: Run) -> str:
    counts = run.counts()
    attributes = {
        "name": printable(name),
        "tests": len(run.tests),
        "failures": counts["fail"],
        "errors": counts["error"],
        "skipped": counts["skip"] + counts["known"],
        "time": f"{(run.finished - run.started).total_seconds():.3f}",
        "timestamp": run.started.isoformat(timespec="seconds"),
    }
    return f"<testsuite {' '.join(f'{k}={quoteattr(str(v))}' for k, v in attributes.items())}>\n"


def _properties(run: Run) -> ElementTree.Element:
    properties = ElementTree.Element("properties")
    for prefix, record in (("kernel", run.kernel), ("machine", run.machine)):
        for name, value in record:
            for entry in filter(None, value if isinstance(value, list) else [value]):
                text = printable(entry)
                ElementTree.SubElement(properties, "property", name=f"{prefix}.{name}", value=text)
    return properties


def _case(result: Result, prefix: str) -> ElementTree.Element:
    file, _, name = printable(result.id).partition("::")
    module = prefix + file.removesuffix(".py").replace("/", ".")
    case = ElementTree.Element(
        "testcase", classname=module, name=name or file, time=f"{result.seconds:.3f}"
    )
    if result.outcome in _ELEMENTS:
        headline = "; ".join(f.headline for f in result.every_finding()) or result.message
        if result.outcome == "known":
            headline = f"known fault: {', '.join(result.known_faults())}"
        tag = _ELEMENTS[result.outcome]
        detail = ElementTree.SubElement(case, tag, message=printable(headline))
        detail.text = describe_failure(result)
    return case


def _serialized(element: ElementTree.Element) -> str:
    return ElementTree.tostring(element, encoding="unicode") + "\n"
