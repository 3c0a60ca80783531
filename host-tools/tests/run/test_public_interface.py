"""The shipped tests keep to the public interface, and all of that is documented and needed."""

import ast
import importlib
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
from commands import BIN, CHECKOUT, finish, start

from zcbed import testing

SHIPPED = sorted((CHECKOUT / "guest-tests").rglob("*.py"))
MODULES = ["zcbed.testing"]
MODULES += [module.name for module in pkgutil.iter_modules(testing.__path__, "zcbed.testing.")]
PUBLIC = {module: importlib.import_module(module).__all__ for module in MODULES}
RELEASED = {"MSG_ZEROCOPY", "PLAIN", "Completion", "GuestError", "Lane", "Tcpdump", "Walk"}
RELEASED |= {"flood", "ids", "on"}
NAMEDTUPLE_METHODS = {"_replace", "_asdict"}
FIXTURE_CENSUS = """
import json, pathlib

def pytest_collection_finish(session):
    origins = set()
    for item in session.items:
        for name in item.fixturenames:
            found = item._fixtureinfo.name2fixturedefs.get(name)
            origins.add((name, found[-1].func.__module__ if found else None))
    pathlib.Path("fixtures.json").write_text(json.dumps(list(origins)))
"""


def documented():
    """Every dotted name in code in the pages that describe the interface, and its parts."""
    pages = (
        CHECKOUT / f"docs/{name}.md" for name in ("writing-tests", "vhost", "interfaces", "races")
    )
    code = " ".join(re.findall(r"`+([^`]+)`+", "".join(page.read_text() for page in pages)))
    return {*re.findall(r"\w+", code), *re.findall(r"[\w.]+", code)}


def imports(source):
    """Each module and name that comes from zcbed or from a file beside this one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((a.name, None) for a in node.names if a.name.split(".")[0] == "zcbed")
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("zcbed")):
            yield from ((node.module, alias.name) for alias in node.names)


def trespasses(source):
    found = [f"{m}: {name}" for m, name in imports(source) if name not in PUBLIC.get(m, ())]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            if re.match("_[^_]", node.attr) and node.attr not in NAMEDTUPLE_METHODS:
                found.append(node.attr)
        elif isinstance(node, ast.arg | ast.Constant):
            found += re.findall(r"_zcbed\w*", ast.unparse(node))
    return found


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_shipped_file_keeps_to_the_interface(file):
    assert trespasses(file.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "import zcbed.net.path",
        "from zcbed.testing import Trial",
        "from .helpers import x",
        "def test():\n from zcbed.errors import KernelFailure",
        "def test(_zcbed_testbed): pass",
        "request.getfixturevalue('_zcbed_cell')",
        "flow._nudge()",
    ],
)
def test_each_kind_of_trespass_is_seen(source):
    assert len(trespasses(source)) == 1


def test_exports_are_documented_and_needed():
    exported = {(module, name) for module, names in PUBLIC.items() for name in names}
    used = {pair for file in SHIPPED for pair in imports(file.read_text())}
    assert {*MODULES, *(name for _, name in exported)} - documented() == set()
    assert exported - used <= {("zcbed.testing", name) for name in RELEASED}
    assert RELEASED - set(PUBLIC["zcbed.testing"]) == set()


def run_pytest(*words):
    return finish(start(BIN / "pytest", "-q", "-p", "no:cacheprovider", *words))


def test_copies_elsewhere_find_their_fixtures_and_those_of_the_plugin_are_documented():
    for file in (CHECKOUT / "guest-tests").rglob("*"):
        if file.suffix == ".toml" or file.match("test_*.py"):
            shutil.copy(file, ".")
    Path("conftest.py").write_text(FIXTURE_CENSUS)
    assert run_pytest("--collect-only", "-q", "--slow").returncode == 0
    origins = json.loads(Path("fixtures.json").read_text())
    assert {name for name, module in origins if module is None} == {"request"}
    ours = {name for name, module in origins if module and module.startswith("zcbed.")}
    assert {"flow", "check", "pair", "ring"} <= ours
    assert {name for name in ours if not name.startswith("_zcbed")} - documented() == set()


def test_a_users_own_use_of_a_fixtures_name_is_left_alone():
    Path("test_unrelated.py").write_text(
        "def pytest_generate_tests(metafunc):\n"
        "    metafunc.parametrize('pair, ring, operation', [(1, 2, 3)])\n"
        "def test(pair, ring, operation):\n"
        "    assert (pair, ring, operation) == (1, 2, 3)\n"
    )
    Path("test_related.py").write_text(
        "import pytest, zcbed.testing\n"
        "@pytest.fixture\n"
        "def pair():\n"
        "    return 1\n"
        "def test(pair):\n"
        "    assert pair == 1\n"
    )
    for file in ("test_unrelated.py", "test_related.py"):
        assert run_pytest(file).stdout.splitlines()[-1].startswith("1 passed")
