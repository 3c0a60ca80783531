"""report.html in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_runs import result, run_of

from zcbed.report.directory import write_reports
from zcbed.report.overview import Overview
from zcbed.report.runset import RunSet
from zcbed.tools import find_tool

MARKUP = "</script><img src=x onerror='document.title=1'><b id=injected>&amp;<!--"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_tool("chromium"), args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a verdict's page, moved away from all other files."""
    page, complaints = browser.new_page(), []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))

    def open_page(verdict):
        write_reports(Path(), verdict)
        Path("alone").mkdir()
        page.goto(Path("report.html").rename("alone/report.html").absolute().as_uri())
        return page

    yield open_page
    page.close()
    assert complaints == []


def two_kernels(outcome):
    Path("lost.pcap").write_bytes(b"\xd4\xc3\xb2\xa1 frames")
    evidence = {"promise": "No id is lost.", "timeline": ["send", MARKUP], "pcap": "lost.pcap"}
    evidence |= {"message": MARKUP, "splat": f"BUG: {MARKUP}", "repeat": "zcbed run 'x'"}
    good = result("t.py::test_flag[veth]", "pass", topology="veth")
    lost = result(f"t.py::test_ids[{MARKUP}]", outcome, topology="virtio", **evidence)
    return RunSet({"old": run_of(good), MARKUP: run_of(good, lost, notes=[MARKUP])})


def test_a_failure_shows_its_evidence_as_text(show):
    page = show(Overview(two_kernels("fail")))
    assert page.title() == "zcbed: FAIL: 2 pass, 1 FAIL"
    assert page.locator("#injected, img").count() == 0
    shown = page.locator("#list details[open] dd").all_inner_texts()
    assert shown == [
        *("No id is lost.", MARKUP, f"BUG: {MARKUP}", f"send\n{MARKUP}"),
        *("lost.pcap", "zcbed run 'x'"),
    ]
    with page.expect_download() as download:
        page.get_by_role("link", name="lost.pcap").click()
    assert download.value.path().read_bytes() == Path("lost.pcap").read_bytes()


def test_grid_and_filters_work_by_keyboard(show):
    page = show(Overview(two_kernels("fail")))
    assert page.locator("#grid td").all_inner_texts() == ["1 pass", "1 pass", "not run", "1 FAIL"]
    for key in ("Tab", "Tab", "Tab", "Enter"):  # The link, then the grid's second cell.
        page.keyboard.press(key)
    expect(page.locator("#list summary")).to_have_text([f"passt.py::test_flag[veth]{MARKUP}"])
    for key in ("Tab", "Tab", "Home", "Tab", "Home", "Tab"):  # All kernels, all topologies.
        page.keyboard.press(key)
    expect(page.locator("#list summary")).to_have_count(3)
    page.keyboard.type("FLAG veth")
    expect(page.get_by_role("status")).to_have_text("2 of 3 results match.")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#list details[open]")).to_have_count(1)


def test_changes_against_the_baseline(show):
    page = show(Overview.of(two_kernels("fail"), two_kernels("pass")))
    expect(page.locator("h1")).to_contain_text("REGRESSION")
    page.get_by_label("Show").select_option("regressions")
    expect(page.locator("#list .change")).to_have_text(["regressed, was pass"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_contrast(show, scheme):
    page = show(Overview(two_kernels("fail")))
    page.emulate_media(color_scheme=scheme)

    def luminance(selector, style):
        colour = page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{style}")
        channels = (((int(c) / 255 + 0.055) / 1.055) ** 2.4 for c in colour[4:-1].split(","))
        return 0.05 + sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    back = luminance("body", "backgroundColor")
    assert (back < 0.5) == (scheme == "dark")
    for selector in ("body", ".pass", ".fail", ".quiet", "a"):
        text = luminance(selector, "color")
        assert max(text / back, back / text) >= 4.5


def test_many_results_come_a_page_at_a_time(show):
    tests = [result(f"t.py::test[{number}]", "pass") for number in range(100_000)]
    page = show(Overview(RunSet.of(run_of(*tests))))
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#list details")).to_have_count(400)
    page.get_by_label("Search").fill("[99999]")
    expect(page.locator("#list code")).to_have_text(["t.py::test[99999]"])
