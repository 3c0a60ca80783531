"""List or prune the cached kernels, sources, workspaces and results of bases."""

import argparse

from zcbed.errors import ZcbedError, unknown_name
from zcbed.kernel.inventory import Entry, entries
from zcbed.resources import cache_dir

_DEFAULT_DAYS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", help="show each entry's size and idle time (the default)")
    prune = actions.add_parser("prune", help="remove entries that have not been used lately")
    age = prune.add_mutually_exclusive_group()
    age.add_argument(
        "--older-than",
        type=float,
        default=_DEFAULT_DAYS,
        metavar="DAYS",
        help=f"remove what was last used more than DAYS ago (default: {_DEFAULT_DAYS})",
    )
    age.add_argument("--all", action="store_true", help="remove everything")
    remove = actions.add_parser("remove", help="remove entries, so that they are made afresh")
    remove.add_argument("names", nargs="+", metavar="NAME", help="as listed, such as debian:latest")


def execute(args: argparse.Namespace) -> int:
    present = list(entries())
    if args.action == "prune":
        if not args.older_than >= 0:
            raise ZcbedError(f"--older-than takes 0 or more days, not {args.older_than}")
        _remove([e for e in present if args.all or e.unfinished or e.idle_days > args.older_than])
    elif args.action == "remove":
        names = {entry.name for entry in present}
        for name in args.names:
            if not names:
                raise ZcbedError(f"the cache is empty, so it has no '{name}'")
            if name not in names:
                raise unknown_name("cache entry", name, names)
        if not _remove([entry for entry in present if entry.name in args.names]):
            raise ZcbedError("an entry is in use; try again when its build has ended")
    else:
        _list(present)
    return 0


def _list(present: list[Entry]) -> None:
    width = max((len(entry.name) for entry in present), default=0)
    total = 0
    for entry in present:
        size = entry.size()
        total += size
        figures = f"{_mebibytes(size):>10}  {entry.idle_days:3.0f} days idle"
        print(f"{entry.name:{width}}  {figures}  {entry.contents()}".rstrip())
    print(f"{_mebibytes(total)} in {cache_dir('')}")


def _remove(doomed: list[Entry]) -> bool:
    freed, complete = 0, True
    for entry in doomed:
        size = entry.size()
        if entry.remove():
            print(f"removed {entry.name}")
            freed += size
        else:
            print(f"kept {entry.name}: in use")
            complete = False
    print(f"freed {_mebibytes(freed)}")
    return complete


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"
