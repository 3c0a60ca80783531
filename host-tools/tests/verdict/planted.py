"""Edits of Debian's sources. Their diffs are made afresh, since those sources move on."""

import difflib
from dataclasses import dataclass

from fake_kernels import git, write

from zcbed.kernel.source import debian_tree
from zcbed.resources import cached

SERIES = "6.12"


def original(file, series=SERIES):
    source = debian_tree(series, print)
    return source.store.read("cat-file", "blob", f"{source.tree}:{file}")


@dataclass(frozen=True)
class Edit:
    subject: str
    file: str
    old: str
    new: str

    def applied_to(self, text):
        assert text.count(self.old) == 1, f"{self.file} has changed; adapt '{self.subject}'"
        return text.replace(self.old, self.new)

    def diff(self, series=SERIES):
        before = original(self.file, series)
        sides = (text.splitlines(keepends=True) for text in (before, self.applied_to(before)))
        return "".join(difflib.unified_diff(*sides, f"a/{self.file}", f"b/{self.file}"))

    def place_of(self, statement, series=SERIES):
        """As `file:line`, after the edit."""
        before, _ = self.applied_to(original(self.file, series)).split(statement)
        line = before.count("\n") + 1
        return f"{self.file}:{line}"


_SG_FROM_ITER = "int zerocopy_sg_from_iter(struct sk_buff *skb, struct iov_iter *from)\n{\n"
_COPY_HEAD = "\t/* copy up to skb headlen */\n"
_REALLOC = "\tif (uarg) {\n\t\tstruct ubuf_info_msgzc"
_CONSUME = "\terr = copied;\n\n\tconsume_skb(skb);\n"

HIDDEN_COPY = Edit(
    "net: report success from skb_copy_ubufs()",
    "net/core/skbuff.c",
    "release:\n\tskb_zcopy_clear(skb, false);",
    "release:\n\tskb_zcopy_clear(skb, true);",
)
UNREACHABLE_LINE = Edit(
    "net: refuse absurd zerocopy lengths",
    "net/core/skbuff.c",
    _REALLOC,
    "\tif (size > INT_MAX)\n\t\treturn ERR_PTR(-E2BIG);\n\n" + _REALLOC,
)
USE_AFTER_FREE = Edit(
    "ipv4: set MSG_TRUNC last in ip_recv_error()",
    "net/ipv4/ip_sockglue.c",
    _CONSUME,
    _CONSUME + "\tif (skb->len > len)\n\t\tmsg->msg_flags |= MSG_TRUNC;\n",
)
LEAK = Edit(
    "ipv6: keep a copy of each error",
    "net/ipv6/datagram.c",
    _CONSUME,
    "\tif (!kmemdup(&errhdr, sizeof(errhdr), GFP_KERNEL))\n\t\tcopied = -ENOMEM;\n" + _CONSUME,
)
# 5% of what a 4 KiB TCP send costs in the send call, and in the ACK that completes it.
_WASTE = '\tasm volatile(".rept {}; nop; .endr");\n'
SLOW_SEND = Edit(
    "net: dawdle in msg_zerocopy_alloc()",
    "net/core/skbuff.c",
    "\tuarg->bytelen = size;\n",
    "\tuarg->bytelen = size;\n" + _WASTE.format(270),
)
SLOW_COMPLETION = Edit(
    "net: dawdle in __msg_zerocopy_callback()",
    "net/core/skbuff.c",
    "\tis_zerocopy = uarg->zerocopy;\n",
    "\tis_zerocopy = uarg->zerocopy;\n" + _WASTE.format(360),
)
COMMENT = Edit(
    "net: reword a comment",
    "net/core/datagram.c",
    _COPY_HEAD,
    "\t/* The linear part is always copied. */\n",
)
TYPO = Edit("net: add a local", COMMENT.file, _SG_FROM_ITER, _SG_FROM_ITER + "\tint spare\n")
TYPO_MENDED = Edit("net: drop the local", COMMENT.file, TYPO.new, TYPO.old)


def note(number):
    """A change that compiles nothing."""
    title = "\nMSG_ZEROCOPY\n============\n"
    file = "Documentation/networking/msg_zerocopy.rst"
    return Edit(f"docs: add note {number}", file, title, f"{title}\nNote {number}.\n")


def users_tree(series=SERIES):
    """Eight commits on the source, a stash, and a change that is staged but not committed."""
    source = debian_tree(series, print)
    history = (note(1), COMMENT, note(2), TYPO, TYPO_MENDED, HIDDEN_COPY, note(3), note(4))

    def fill(tree):
        def change(edit):
            write(tree, {edit.file: edit.applied_to((tree / edit.file).read_text())})

        git(tree, "init", "-q")
        write(tree, {".git/objects/info/alternates": f"{source.store.directory}/objects\n"})
        git(tree, "reset", "--hard", git(tree, "commit-tree", "-m", "Base", source.tree).strip())
        for edit in history:
            change(edit)
            git(tree, "commit", "-m", edit.subject, edit.file)
        change(note(5))
        git(tree, "stash")
        git(tree, "checkout", "HEAD~8", "--", HIDDEN_COPY.file)

    # At a lasting path, so that its workspace serves the next run too.
    return cached("test-trees", f"linux-{source.tree[:12]}", fill)
