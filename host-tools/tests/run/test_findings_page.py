"""docs/findings.md says what the known faults and the patches do."""

import findings
import pytest
from commands import CHECKOUT

FAULTS = findings.described_faults()


def test_page_is_current_and_lists_each_fault_once():
    text = findings.PAGE.read_text()
    assert text == findings.page()
    assert [fault.name for fault in FAULTS if text.count(f"\n| `{fault.name}`") != 1] == []


def test_each_patch_belongs_to_one_open_fault_and_names_its_test():
    patched = [fault for fault in FAULTS if fault.patch]
    files = (CHECKOUT / "vm/patches/fixes").glob("*.patch")
    assert sorted(fault.patch_file for fault in patched) == sorted(files)
    for fault in patched:
        assert fault.table not in ("fixed", "taste")
        assert f"\n{fault.test}.\n" in fault.patch_file.read_text()


def test_all_entries_of_a_fault_agree_on_memory_safety():
    assert [f.name for f in FAULTS if len({entry.memory_safety for entry in f.entries}) > 1] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[so-zerocopy-leaks-enotsupp]", "[other]", "do not both have: other, so-zerocopy-leaks"),
        ('table = "taste"', 'table = "fixed"', "must have an end exactly if it is fixed"),
        ('table = "fixed"', 'table = "xdp"', "must have an end exactly if it is fixed"),
    ],
)
def test_data_that_contradicts_the_known_faults_is_refused(
    tmp_path, monkeypatch, old, new, message
):
    (tmp_path / "findings.toml").write_text(findings.DATA.read_text().replace(old, new))
    monkeypatch.setattr(findings, "DATA", tmp_path / "findings.toml")
    with pytest.raises(SystemExit, match=message):
        findings.page()
