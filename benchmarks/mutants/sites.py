"""Find the places to mutate in a C file, and rewrite each so that a number switches it.

The macros are those of vm/patches/faults/mutants.patch.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import tree_sitter_c
from tree_sitter import Language, Node, Parser

USE = (
    r"zcopy|zerocopy|orphan_frags|copy_ubufs|shared_frag|zckey|vhost_net_ubuf|account_pinned_pages"
    r"|\bubufs\b|\bubuf->|msg_ubuf|io_notif_|SKBFL_|MSG_ZEROCOPY|SOCK_ZEROCOPY"
)
"""In the name of a zerocopy helper, flag or reference count."""
_RECEIVE_SIDE = re.compile(r"tcp_zerocopy_(receive|vm_|set_hint)|zerocopy_rcv|receive_fallback")
_HINTS = ("likely", "unlikely")
_REPORTING = re.compile(r"(DEBUG_NET_)?(WARN|(BUILD_)?BUG)|pr_|trace_|rdsdebug|vq_err|lockdep_")
_DECLARING = re.compile(r"guard\b|DEFINE_|DECLARE_|LIST_HEAD")
_BRANCHES = ("if_statement", "while_statement", "do_statement", "conditional_expression")
# Every packet passes these, and they do nothing unless this argument is a zerocopy packet.
_ACTS_ON = {"skb_orphan_frags": 0, "skb_orphan_frags_rx": 0, "skb_zerocopy_clone": 1}

_PARSER = Parser(Language(tree_sitter_c.language()))


@dataclass(frozen=True)
class Mutant:
    number: int
    file: str
    line: int
    function: str
    name: str
    """Says what it does, and stays the same when other code moves."""


class Mutator:
    """Numbers the mutants of one file after another."""

    def __init__(self, parameters: Mapping[str, list[str]]) -> None:
        """`parameters` has their types, for each zerocopy helper."""
        self.mutants: list[Mutant] = []
        self._parameters = parameters
        self._names = Counter[str]()

    def rewrite(self, file: str, source: bytes, whole: Collection[str]) -> bytes:
        """Mutate all of the functions in `whole`, and in others what uses zerocopy."""
        self._file = file
        self._insertions: list[tuple[int, str]] = []
        for self._function, definition in functions(source):
            self._whole = self._function in whole
            # Elsewhere it is a common name for a pointer to user space.
            self._use = re.compile(rf"{USE}|\buarg" if "ubuf" in _text(definition) else USE)
            if self._concerns(definition) and not _RECEIVE_SIDE.search(self._function):
                self._mutate_function(definition)
        # The sort is stable, and an outer node is opened before, and closed after, an inner one.
        for offset, text in sorted(self._insertions, key=lambda entry: entry[0])[::-1]:
            source = source[:offset] + text.encode() + source[offset:]
        return source

    def _mutate_function(self, definition: Node) -> None:
        body = _field(definition, "body")
        if self._whole:
            declarator = _field(definition, "declarator")
            void = _text(_field(definition, "type")) == "void" and "*" not in _text(declarator)[:1]
            number = self._add(definition, "returns at once")
            exit_ = f" if (zcbed_mutated({number})) return{'' if void else ' 0'};"
            self._insertions.append((body.start_byte + 1, exit_))
        self._visit(body)

    def _visit(self, node: Node) -> None:
        if _is_function(node) or _REPORTING.match(_callee(node)):
            return
        closing = self._open(node) if not node.has_error else ""
        for child in node.named_children:
            if _decides(child, node) or (node.type == "return_statement" and _is_logical(child)):
                self._visit_condition(child)
            elif not re.match("preproc_(def|function|call)", child.type):
                self._visit(child)
        self._insertions.append((node.end_byte, closing))

    def _open(self, node: Node) -> str:
        """Insert what goes before a node, and return what goes after it."""
        if node.type == "expression_statement" and node.named_children and self._concerns(node):
            if _can_drop(node):
                number = self._add(node, "drops", node)
                self._insertions.append((node.start_byte, f"{{ if (!zcbed_mutated({number})) "))
                return " }"
            value = node.named_children[0].child_by_field_name("right")
            if value and _callee(value) in self._parameters.keys() - _ACTS_ON:
                number = self._add(node, "has 0 for", value)
                self._insertions.append((value.start_byte, f"zcbed_mutated({number}) ? 0 : "))
        if self._whole and (error := _error_code(node)):
            number = self._add(node, "has 0 for the error in", node)
            self._insertions.append((error.start_byte, f"zcbed_mutated({number}) ? 0 : "))
        elif node.type == "call_expression":
            return self._open_call(node)
        return ""

    def _open_call(self, call: Node) -> str:
        arguments = _field(call, "arguments").named_children
        types = self._parameters.get(_callee(call), [])
        pairs = [i for i in range(len(types) - 1) if types[i] == types[i + 1]]
        closing = ""
        if _callee(call) in _ACTS_ON and call.parent and call.parent.type != "expression_statement":
            number, skb = self._add(call, "drops", call), arguments[_ACTS_ON[_callee(call)]]
            self._insertions.append((call.start_byte, f"zcbed_call({number}, {_text(skb)}, "))
            closing = ")"
        if pairs and len(arguments) == len(types):
            first, second = arguments[pairs[0] : pairs[0] + 2]
            number = self._add(call, f"swaps {_text(first)} and {_text(second)} in", call)
            for own, other, test in ((first, second, "mutated"), (second, first, "selected")):
                swap = f"zcbed_{test}({number}) ? ({_text(other)}) : "
                self._insertions.append((own.start_byte, swap))
        return closing

    def _visit_condition(self, node: Node) -> None:
        """Force each operand of && and ||, since one may hide another."""
        if node.has_error or _REPORTING.match(_callee(node)) or node.type == "number_literal":
            return
        if operands := _operands(node):
            for operand in operands:
                self._visit_condition(operand)
        elif _callee(node) in _ACTS_ON or not self._concerns(node):
            self._visit(node)
        else:
            true, false = (self._add(node, f"has {value} for", node) for value in ("true", "false"))
            self._insertions.append((node.start_byte, f"zcbed_condition({true}, {false}, "))
            self._visit(node)
            self._insertions.append((node.end_byte, ")"))

    def _concerns(self, node: Node) -> bool:
        return self._whole or bool(self._use.search(_text(node)))

    def _add(self, node: Node, change: str, subject: Node | None = None) -> int:
        name = " ".join([self._function, change, _text(subject).rstrip(";") if subject else ""])
        self._names[name := name.strip()] += 1
        if self._names[name] > 1:
            name += f" #{self._names[name]}"
        number, line = len(self.mutants) + 1, node.start_point[0] + 1
        self.mutants.append(Mutant(number, self._file, line, self._function, name))
        return number


def functions(source: bytes) -> Iterator[tuple[str, Node]]:
    pending = [_PARSER.parse(source).root_node]
    while pending:
        node = pending.pop()
        if _is_function(node) and (signature := _signature(node)):
            yield _text(_field(signature, "declarator")), node
        if node.has_error or not _is_function(node):
            pending += reversed(node.named_children)


def parameter_types(definition: Node) -> list[str]:
    signature = _signature(definition)
    assert signature
    declarations = map(_text, _field(signature, "parameters").named_children)
    return [re.sub(r"\w+$", "", declaration) for declaration in declarations]


def _is_function(node: Node) -> bool:
    """A macro can make a loop look like a function, or a function swallow those after it."""
    return node.type == "function_definition" and node.start_point[1] == 0


def _signature(definition: Node) -> Node | None:
    node: Node | None = definition
    while node and node.type != "function_declarator":
        node = node.child_by_field_name("declarator")
    return node


def _decides(condition: Node, node: Node) -> bool:
    """Not in `a ?: b`, where it is also the value."""
    if node.type == "conditional_expression" and not node.child_by_field_name("consequence"):
        return False
    return node.type in _BRANCHES and condition == node.child_by_field_name("condition")


def _operands(node: Node) -> list[Node]:
    if _callee(node) in _HINTS:
        return _field(node, "arguments").named_children
    if node.type == "parenthesized_expression" or _operator(node) in ("!", "&&", "||"):
        return [child for child in node.named_children if child.type != "comment"]
    return []


def _is_logical(node: Node) -> bool:
    if node.type == "parenthesized_expression":
        return any(map(_is_logical, node.named_children))
    return _operator(node) in ("!", "&&", "||", "==", "!=", "<", ">", "<=", ">=")


def _can_drop(statement: Node) -> bool:
    """Without its assignment a local may be undefined, and the mutant then means nothing."""
    expression = statement.named_children[0]
    if _operator(expression) == "=" and (left := _field(expression, "left")).type == "identifier":
        function = statement
        while not _is_function(function) and function.parent:
            function = function.parent
        return bool(re.search(rf"\w(?<!else)[ *]+{_text(left)} = ", _text(function)))
    name = _callee(expression)
    return expression.type != "identifier" and not (
        _REPORTING.match(name) or _DECLARING.match(name)
    )


def _error_code(node: Node) -> Node | None:
    """The -EFOO of a `return` or an assignment."""
    if node.type == "return_statement" or _operator(node) == "=":
        return next((c for c in node.named_children if re.fullmatch(r"-E[A-Z]+", _text(c))), None)
    return None


def _callee(node: Node) -> str:
    return _text(_field(node, "function")) if node.type == "call_expression" else ""


def _operator(node: Node) -> str:
    operator = node.child_by_field_name("operator")
    return operator.type if operator else ""


def _field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    assert child, f"a {node.type} has no {name}"
    return child


def _text(node: Node) -> str:
    return " ".join((node.text or b"").decode(errors="replace").split())
