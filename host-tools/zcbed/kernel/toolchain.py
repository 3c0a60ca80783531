"""The programs that build a kernel, and the variables of make that choose others."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import Architecture
from zcbed.tools import find_tool, run_tool

_OURS = {
    **dict.fromkeys(("O", "KBUILD_OUTPUT", "M", "KBUILD_EXTMOD"), "zcbed builds in its cache"),
    **dict.fromkeys(("KCONFIG_CONFIG", "KCONFIG_ALLCONFIG"), "use --config"),
    "ARCH": "use --arch",
}
# By kbuild's variable, GNU's program and LLVM's.
_PROGRAMS = {
    "CC": ("gcc", "clang"),
    "LD": ("ld", "ld.lld"),
    **{name.upper(): (name, f"llvm-{name}") for name in ("ar", "nm", "objcopy")},
}
_PATHS = {*_PROGRAMS, "LLVM", "CROSS_COMPILE", "HOSTCC", "PAHOLE"}
_WRAPPERS = ("ccache", "sccache", "distcc", "icecc")


def parse_make_options(typed: Iterable[str]) -> dict[str, str]:
    """As for make, the last value counts. Their order makes no other kernel."""
    options = {}
    for text in typed:
        if not (found := re.fullmatch(r"\s*([A-Za-z_][\w.-]*)\s*=\s*(.*?)\s*", text)):
            raise ZcbedError(f"--make-option takes NAME=VALUE, such as LLVM=1, not {text!r}")
        name, value = found.groups()
        if name in _OURS:
            raise ZcbedError(f"--make-option cannot set {name}: {_OURS[name]}")
        if name.startswith("CONFIG_"):
            raise ZcbedError(f"--make-option cannot set {name}: use --config")
        if name in _PATHS and "/" in value.partition(" ")[0]:  # make runs somewhere else.
            value = os.path.join(os.getcwd(), os.path.expanduser(value))
        options[name] = value
    return dict(sorted(options.items()))


@dataclass(frozen=True)
class Toolchain:
    arch: Architecture
    options: Mapping[str, str] = field(default_factory=dict)

    def identity(self, *, btf: bool) -> str:
        """A kernel built by other programs, or with other options, is another kernel."""
        named = ["CC", "LD", *(["PAHOLE"] if btf else [])]
        named += ["HOSTCC"] if "HOSTCC" in self.options else []
        versions = [self._version(variable) for variable in named]
        if self.options:  # Or make would miss these only after minutes.
            for variable in _PROGRAMS:
                self._command(variable)
        return "\n".join([*versions, *self._assignments(self.options)])

    def require_gcov(self) -> None:
        """The counters are read with the host's gcov, which understands only its own gcc's."""
        ours, default = (each._version("CC") for each in (self, Toolchain(self.arch)))
        if ours.partition(" ")[2] != default.partition(" ")[2]:
            raise ZcbedError(f"--coverage needs the default compiler, {default}, not {ours}")

    def variables(self) -> list[str]:
        """For make's command line."""
        compiler = self._command("CC")
        # gcc 15 defaults to C23, and before Linux 6.14 some makefiles name no standard.
        standard = run_tool([*compiler, "-E", "-P", "-"], stdin="__STDC_VERSION__")
        if re.search(r"\b20[2-9]\d{3}L", standard):
            compiler.append("-std=gnu11")
        if shutil.which("ccache") and os.path.basename(compiler[0]) not in _WRAPPERS:
            compiler.insert(0, "ccache")
        cross = {"CROSS_COMPILE": self.arch.cross_prefix} if self.arch.cross_prefix else {}
        chosen = {"ARCH": self.arch.kbuild, "CC": "", **cross, **self.options}
        return self._assignments(chosen | {"CC": shlex.join(compiler)})

    @staticmethod
    def _assignments(variables: Mapping[str, str]) -> list[str]:
        return [f"{name}={value}" for name, value in variables.items()]

    def _version(self, variable: str) -> str:
        return run_tool([*self._command(variable), "--version"]).partition("\n")[0]

    def _command(self, variable: str) -> list[str]:
        """What kbuild will run for this variable."""
        try:
            command = shlex.split(self.options.get(variable, "")) or [self._default(variable)]
        except ValueError as error:
            raise ZcbedError(f"--make-option {variable} has an unclosed quote") from error
        wrapped = os.path.basename(command[0]) in _WRAPPERS
        try:
            for program in command[: 1 + wrapped]:
                find_tool(program)
        except ZcbedError as error:
            if not self.options:
                raise
            raise ZcbedError(
                f"{error}. It is the {variable} of this build; --make-option names another, as in"
                f" {variable}=/path/to/it, LLVM=-19 or LLVM=/path/to/bin/"
            ) from error
        return command

    def _default(self, variable: str) -> str:
        if variable not in _PROGRAMS:
            return {"PAHOLE": "pahole", "HOSTCC": "gcc"}[variable]
        gnu, llvms = _PROGRAMS[variable]
        if not (llvm := self.options.get("LLVM")):
            return self.options.get("CROSS_COMPILE", self.arch.cross_prefix) + gnu
        if llvm.endswith("/"):
            return llvm + llvms
        return llvms + llvm if llvm.startswith("-") else llvms
