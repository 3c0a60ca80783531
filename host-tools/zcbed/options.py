"""The options that the `zcbed` command and the pytest plugin have in common."""

import argparse
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zcbed.errors import ZcbedError
from zcbed.kernel.arch import TARGETS, target_name
from zcbed.kernel.model import DEFAULT_SPEC, KernelRequest

NO_TOPOLOGY = "none"
"""Where a topology is named, this stands for the tests that use none."""

AddOption = Callable[..., object]
"""argparse's `add_argument` or pytest's `addoption`."""


def _repeatable(add: AddOption, name: str, metavar: str, text: str, **more: object) -> None:
    add(name, action="append", default=[], metavar=metavar, help=f"{text}; repeatable", **more)


def declare_kernel_options(add: AddOption) -> None:
    specs = "an image, build directory, package, source tree, TREE@REV, host, debian:SERIES or "
    add("--kernel", metavar="SPEC", help=f"{specs}debian-source:SERIES (default: {DEFAULT_SPEC})")
    _repeatable(
        add, "--patch", "FILE|ID", "a diff, mbox, directory, message id or its URL, for a source"
    )
    _repeatable(add, "--config", "FRAGMENT", "a Kconfig fragment for a build", dest="fragments")
    _repeatable(add, "--make-option", "NAME=VALUE", "for the kernel's make, such as LLVM=1")
    profiles = "`debug` builds with KASAN, lockdep and kmemleak, and `kcsan` with KCSAN"
    add("--profile", default="default", type=str.lower, metavar="NAME", help=profiles)
    add("--coverage", action="store_true", help="build with gcov, and report the lines reached")
    add("--arch", metavar="NAME", help=f"{', '.join(TARGETS)} (default: an image's own, or x86_64)")


def declare_machine_options(add: AddOption) -> None:
    declare_boot_options(add)
    _repeatable(add, "--topology", "NAME|FILE", "use only this topology")


def declare_boot_options(add: AddOption) -> None:
    declare_kernel_options(add)
    _repeatable(add, "--append", "ARGS", "add to the kernel's command line")
    declare_qemu_options(add)


def declare_qemu_options(add: AddOption) -> None:
    add("--fresh-boot", action="store_true", help="boot each guest, and restore no saved one")
    add(
        "--accel",
        choices=("auto", "kvm", "tcg"),
        default="auto",
        type=str.lower,
        help="`auto` uses KVM where it is seen to work",
    )


def declare_suite_options(add: AddOption, *strict_aliases: str) -> None:
    declare_machine_options(add)
    add("--out", type=Path, metavar="DIR", help="write results, logs and captures here")
    add("--slow", action="store_true", help="also run the slow tests, such as the nested guest")
    _repeatable(add, "--known-faults", "FILE", "add to the shipped known faults", type=Path)
    add(
        *strict_aliases,
        "--strict-faults",
        action="store_true",
        dest="strict_faults",
        help="count known faults as failures",
    )


def kernel_request(args: argparse.Namespace) -> KernelRequest:
    spec = DEFAULT_SPEC if args.kernel is None else args.kernel
    arch = None if args.arch is None else target_name(args.arch)
    return KernelRequest(
        spec,
        tuple(args.patch),
        tuple(args.fragments),
        args.profile,
        args.coverage,
        arch,
        tuple(args.make_option),
    )


@dataclass(frozen=True)
class Replay:
    """One interleaving: an operation is held at its nth visit to an instruction."""

    operation: str
    symbol: str
    offset: int
    visit: int

    @classmethod
    def parse(cls, text: str) -> "Replay":
        found = re.fullmatch(r"([^:]+):(?:([\w.]+)\+)?0x([0-9a-f]{1,16}):([1-9][0-9]{0,5})", text)
        if not found:
            raise ZcbedError(f"--at takes OPERATION:SYMBOL+0xOFFSET:VISIT, not '{text}'")
        return cls(found[1], found[2] or "", int(found[3], 16), int(found[4]))


@dataclass(frozen=True)
class RaceOptions:
    functions: tuple[str, ...] = ()
    """Hold only in these, and in what they call."""
    replay: Replay | None = None
    alone: bool = False
    """Whether the user asked for races, and for no other test."""

    @property
    def narrowed(self) -> bool:
        return bool(self.functions or self.replay)


@dataclass(frozen=True)
class SuiteOptions:
    kernel: KernelRequest = KernelRequest()  # noqa: RUF009
    topologies: tuple[str, ...] = ()
    append: tuple[str, ...] = ()
    accel: str = "auto"
    out: Path | None = None
    slow: bool = False
    known_faults: tuple[Path, ...] = ()
    strict: bool = False
    races: RaceOptions | None = None
    """With any, every race runs, and not only the few of the default suite."""
    fresh_boot: bool = False

    def __post_init__(self) -> None:
        if any(text.count('"') % 2 for text in self.append):
            raise ZcbedError(f"--append has an unclosed quote: {shlex.join(self.append)}")
        if "--" in " ".join(self.append).split():
            raise ZcbedError("--append takes arguments for the kernel; those after -- are init's")

    @classmethod
    def parsed(cls, args: argparse.Namespace) -> "SuiteOptions":
        """An option that the command does not have keeps its default."""
        given = vars(args)
        return cls(
            kernel_request(args),
            tuple(given.get("topology", ())),
            tuple(" ".join(text.split()) for text in args.append if text.strip()),
            args.accel,
            args.out.expanduser().absolute() if given.get("out") else None,
            given.get("slow", False),
            tuple(given.get("known_faults", ())),
            given.get("strict_faults", False),
            fresh_boot=given.get("fresh_boot", False),
        )

    @property
    def real_topologies(self) -> list[str]:
        return [name for name in self.topologies if name.strip().lower() != NO_TOPOLOGY]

    def machine_arguments(self) -> list[str]:
        """The options that boot the same kernel in the same way."""
        words = self.kernel.arguments()
        for text in self.append:
            words += [f"--append={text}"] if text.startswith("-") else ["--append", text]
        words += ["--fresh-boot"] if self.fresh_boot else []
        return words if self.accel == "auto" else [*words, "--accel", self.accel]
