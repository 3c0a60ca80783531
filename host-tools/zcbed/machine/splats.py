"""Recognise the kernel's reports of its own bugs in a log."""

import re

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
    | \S+:\ hw\ csum\ failure | Attempt\ to\ release\ (alive|TCP)
    | (IPv4:\ )Attempt\ to\ release | sk_free:\ optmem\ leakage | __sk_destruct:\ optmem\ leakage
    """,
    re.VERBOSE,
)
_LINES_KEPT = 200


def find_splat(log: str) -> str | None:
    """Return the first report in `log` from its headline on, without timestamps."""
    lines = [_TIMESTAMP.sub("", line) for line in log.splitlines()]
    for index, line in enumerate(lines):
        if _HEADLINE.match(line):
            return "\n".join(lines[index : index + _LINES_KEPT])
    return None


def last_lines(log: str, count: int = 15) -> str:
    return "\n".join(log.strip().splitlines()[-count:]) or "(the console is empty)"
