"""Recognise the kernel's reports of its own bugs in a log."""

import re

COMPLAINT = "the kernel reported a bug"

_TIMESTAMP = re.compile(r"^(\[[ \d.]+\])?(\[ *[TC]\d+\])? ?")
_HEADLINE = re.compile(
    r"""
      WARNING:\ (CPU:|at\ |\S+:\d+\ at\ |possible|inconsistent|suspicious\ RCU|bad\ unlock
                 |Nested\ lock|held\ lock|lock\ held|\S+\ still\ has\ locks|\S+-safe\ ->)
    | (watchdog:\ )?BUG[:\ ] | \[\ BUG: | kernel\ BUG\ at | Kernel\ panic
    | Oops: | general\ protection\ fault | Unable\ to\ handle\ kernel | Internal\ error:
    | UBSAN: | refcount_t: | list_(add|del)\ (corruption|double) | usercopy:\ Kernel
    | INFO:\ trying\ to\ register\ non-static\ key
    | INFO:\ task\ .*\ blocked | (rcu:\ )?INFO:\ rcu_\w+\ (self-)?detected
    | unregister_netdevice:\ waiting\ for | ref_tracker: | unreferenced\ object
    | [^:]+:\ hw\ csum\ failure | Attempt\ to\ release\ (alive|TCP)
    | (IPv4:\ )Attempt\ to\ release | sk_free:\ optmem\ leakage | __sk_destruct:\ optmem\ leakage
    """,
    re.VERBOSE,
)
# These announce the warning or oops that follows them, and have no trace of their own.
_PRELUDE = re.compile(
    r"refcount_t:|list_|usercopy:|kernel BUG at|Unable to handle|BUG \S+ \("
    r"|BUG: (unable to handle|kernel NULL|.*stack guard page)"
)
_TRACE = re.compile(r" *Call [Tt]race:")
_CONSEQUENCE = re.compile(r"Kernel panic .*(Fatal exception|panic_on_warn)")
_FRAME = re.compile(r"(?m)^\s*(?:RIP: \w+:|pc : |\[<\w+>\] )?(\w+)[\w.]*\+0x")
_GUESSED_FRAME = re.compile(r"(?m)^[ \t]*(?:\[<\w+>\] )?\? .*\n?")
_REPORTING = re.compile(
    r"_*(dump_|show_|warn$|report_bug|handle_bug|(asm_)?exc_|v?panic$|print_|k?asan|kmemleak"
    r"|k[mz]alloc|kmem_cache_alloc|slab_|mark_lock|lock_acquire|raw_spin|check_prev)"
)
_INCIDENTAL = re.compile(r"\(\S+:\d.*\)|, CPU#.*|(\.\w+)*\+0x\S+|\b(0x)?[0-9a-f]*\d[0-9a-f]*\b")
_LINES_KEPT, _FRAMES_COMPARED = 200, 4


def find_splats(log: str) -> list[str]:
    """Return each report in `log` from its headline on, without timestamps."""
    reports: list[list[str]] = []
    announced = False
    for line in (_TIMESTAMP.sub("", line) for line in log.splitlines()):
        if _HEADLINE.match(line):
            if not (announced or (reports and _CONSEQUENCE.match(line))):
                reports.append([])
            announced = bool(_PRELUDE.match(line))
            reports[-1].append(line)
        elif reports and len(reports[-1]) < _LINES_KEPT:
            announced &= not _TRACE.match(line)
            reports[-1].append(line)
    return ["\n".join(lines) for lines in reports]


def find_splat(log: str) -> str | None:
    """All reports as one text."""
    return "\n".join(find_splats(log)) or None


def frames(report: str) -> list[str]:
    """The functions that a report is sure of, less those that only do the reporting."""
    return [name for name in dict.fromkeys(_FRAME.findall(report)) if not _REPORTING.match(name)]


def without_guesses(report: str) -> str:
    """A frame with a `?` may be left on the stack from any earlier call."""
    return _GUESSED_FRAME.sub("", report)


def signature(report: str) -> str:
    """What stays the same when a bug shows again, in another boot or build. Empty for no report."""
    headline = next(filter(_HEADLINE.match, report.splitlines()), "")
    # A CPU that is stuck is caught at another place each time.
    functions = [] if re.search("lockup|detected stall", headline) else frames(report)
    words = [*_INCIDENTAL.sub("", headline).split(), *functions[:_FRAMES_COMPARED]]
    return " ".join(words) if headline else ""


def last_lines(log: str, count: int = 15) -> str:
    return "\n".join(log.strip().splitlines()[-count:]) or "(the console is empty)"
