"""JUnit XML."""

from xml.etree import ElementTree

from zcbed.report.model import Run
from zcbed.report.text import describe_failure, printable

_ELEMENTS = {"fail": "failure", "error": "error", "skip": "skipped", "known": "skipped"}


def junit_xml(run: Run) -> str:
    counts = run.counts()
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name="zcbed",
        tests=str(len(run.tests)),
        failures=str(counts["fail"]),
        errors=str(counts["error"]),
        skipped=str(counts["skip"] + counts["known"]),
        time=f"{(run.finished - run.started).total_seconds():.3f}",
        timestamp=run.started.isoformat(timespec="seconds"),
    )
    properties = ElementTree.SubElement(suite, "properties")
    for prefix, record in (("kernel", run.kernel), ("machine", run.machine)):
        for name, value in record:
            for entry in filter(None, value if isinstance(value, list) else [value]):
                text = printable(entry)
                ElementTree.SubElement(properties, "property", name=f"{prefix}.{name}", value=text)
    for result in run.tests:
        file, _, name = printable(result.id).partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        case = ElementTree.SubElement(
            suite, "testcase", classname=module, name=name or file, time=f"{result.seconds:.3f}"
        )
        if result.outcome in _ELEMENTS:
            headline = result.message.partition("\n")[0]
            if result.outcome == "known":
                headline = f"known fault: {result.known_fault or headline}"
            detail = ElementTree.SubElement(
                case, _ELEMENTS[result.outcome], message=printable(headline)
            )
            detail.text = describe_failure(result)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
