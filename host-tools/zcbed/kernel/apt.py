"""Signed Debian packages through the user's mirror, with apt state of our own."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zcbed.errors import ZcbedError
from zcbed.tools import install_command, missing_packages, run_tool

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
MIRROR_VARIABLE = "ZCBED_DEBIAN_MIRROR"

_DEBIAN_SUITE = re.compile(
    r"(bullseye|bookworm|trixie|forky|duke|sid|(old|oldold|un)?stable|testing)(-security)?"
)
# The host's proxies and credentials still apply. Its hooks would change the system.
_CONFIG = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear APT::Architectures;
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
Acquire::AllowInsecureRepositories "false";
Acquire::Retries "3";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
Dir::State::status "/dev/null";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"""


class Mirrors(NamedTuple):
    main: str
    security: str | None = None


class Package(NamedTuple):
    name: str
    version: str
    depends: tuple[str, ...]


class Archive:
    """Some suites of the Debian archive, indexed under the scratch directory `state`."""

    def __init__(self, state: Path, suites: Sequence[str], architecture: str) -> None:
        main, security = mirrors()
        options = f"[arch={architecture} signed-by={KEYRING} target=Packages]"
        uris = {suite: security if suite.endswith("-security") else main for suite in suites}
        (state / "lists/partial").mkdir(parents=True)
        (state / "apt.conf").write_text(_CONFIG)
        (state / "sources.list").write_text(
            "".join(f"deb {options} {uri} {suite} main\n" for suite, uri in uris.items() if uri)
        )
        self._state = state
        self._options = [
            f"-c={state}/apt.conf",
            f"-oAPT::Architecture={architecture}",
            f"-oDir::Etc::SourceList={state}/sources.list",
            f"-oDir::State::Lists={state}/lists",
            f"-oDir::Cache={state}",
        ]
        run_tool(["apt-get", *self._options, "-qq", "update"])

    def newest(self, name: str) -> Package:
        # apt-cache lists a package's versions from the highest down.
        stanza = run_tool(["apt-cache", *self._options, "show", name]).partition("\n\n")[0]
        fields = dict(re.findall(r"^(\w+): (.*)", stanza, re.MULTILINE))
        if "Version" not in fields:
            raise ZcbedError(f"the Debian mirror has no package {name}")
        depends = re.findall(r"(?:^|, )([^\s,]+)", fields.get("Depends", ""))
        return Package(name, fields["Version"], tuple(depends))

    def download(self, package: Package) -> Path:
        """Fetch a package; apt checks it against the signed index."""
        wanted = f"{package.name}={package.version}"
        run_tool(["apt-get", *self._options, "-qq", "download", wanted], cwd=self._state)
        return next(self._state.glob(f"{package.name}_*.deb"))

    def download_closure(self, names: Sequence[str]) -> list[Path]:
        """Fetch these packages with all that they depend on."""
        (self._state / "archives/partial").mkdir(parents=True)
        only_fetch = ["--download-only", "--no-install-recommends", "-oDebug::NoLocking=1"]
        run_tool(["apt-get", *self._options, "-qq", *only_fetch, "install", *names])
        return sorted(self._state.glob("archives/*.deb"))


def mirrors() -> Mirrors:
    """The user's Debian mirror, and that of the security archive if there is one."""
    if missing := missing_packages("debian"):
        raise ZcbedError(
            "Debian's packages cannot be fetched here; name a kernel of your own with --kernel,"
            f" or run `{install_command(missing)}`"
        )
    if chosen := os.environ.get(MIRROR_VARIABLE, "").split():
        return Mirrors(*chosen[:2])
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Component: main"]
    # Other vendors reuse Debian's suite names. Origin tells, once `apt-get update` has run.
    lines = run_tool([*query, "Origin: Debian"]) or run_tool([*query, "--no-release-info"])
    sources = [line.rsplit(" ", 1) for line in lines.splitlines()]
    sources = [source for source in sources if _DEBIAN_SUITE.fullmatch(source[1])]
    main = [uri for uri, suite in sources if not suite.endswith("-security")]
    security = [uri for uri, suite in sources if suite.endswith("-security")]
    if not main:
        raise ZcbedError(f"apt's sources name no Debian mirror; set {MIRROR_VARIABLE} to one")
    return Mirrors(main[0], *security[:1])
