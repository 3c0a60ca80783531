"""Choose the subcommand, and turn its end into an exit status."""

import argparse
import contextlib
import importlib
import importlib.metadata
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from zcbed.errors import KernelFailure, MissingFeature, ZcbedError, unknown_name

# Each is a module here with `add_arguments` and `execute`. Only the chosen one is imported.
COMMANDS = {
    "run": "boot a kernel and test it",
    "check": "judge a patch: run its base and the patched kernel, and compare",
    "race": "hold one CPU at each point where a second can interfere",
    "compare": "compare two stored runs",
    "bisect": "find the first commit that fails a test",
    "matrix": "run kernels by topologies, on one machine or many",
    "report": "merge stored runs or shards into one report",
    "shell": "open a shell, or run a command, in a guest",
    "repro": "reproduce a TOCTTOU or tcpdump scenario",
    "explain": "say where and why each send is copied",
    "explore": "try random sequences of operations, and shrink a failure",
    "export": "turn a failing test into a stand-alone C program",
    "audit": "judge a program's own use of zerocopy",
    "bench": "measure what zerocopy costs, and gate regressions",
    "build": "fetch or build a kernel without booting it",
    "cache": "list or prune cached kernels and builds",
    "doctor": "say what this machine lacks, and how to get it",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As on stderr, in any locale.
    try:
        return _dispatch(words)
    except KernelFailure as failure:
        return _complain(failure, 1)
    except (ZcbedError, MissingFeature) as error:
        return _complain(error, 2)
    except KeyboardInterrupt:
        return _complain("interrupted", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except OSError as error:
        return _complain(error, 2)
    except Exception as error:
        # Python's own status would be 1, which blames the kernel.
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}:{place.lineno}"
        return _complain(f"internal error at {where}: {error!r:.500}", 2)


def _dispatch(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        parser = _overview()
        parser.parse_args(words)
        parser.error("name a command")
    if words[0] not in COMMANDS:
        raise unknown_name("command", words[0], COMMANDS)
    command = importlib.import_module(f"zcbed.cli.{words[0]}")
    parser = argparse.ArgumentParser(
        prog=f"zcbed {words[0]}", description=command.__doc__, allow_abbrev=False
    )
    command.add_arguments(parser)
    parse = parser.parse_args
    if getattr(command, "INTERMIXED", False):
        parse = parser.parse_intermixed_args
    return int(command.execute(parse(words[1:])))


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zcbed",
        description="Validate a kernel against the MSG_ZEROCOPY and vhost-net zerocopy contract.",
        epilog="Exit status: 0 passed, 1 the kernel failed, 2 bad input or a broken environment.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("zcbed"))
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _complain(problem: object, status: int) -> int:
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print(f"zcbed: {problem}", file=sys.stderr)
    return status
