"""YAML as people really save it, read into plain values that remember their lines.

Every scalar stays text, and the models decide what it means. Left to YAML 1.1, `10:2` would be
602, `no` would be false and `1e-3` would be no number.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from nodestage.errors import JobError
from nodestage.system.text import decode_text

LARGEST_FILE_BYTES = 1 << 20
MOST_VALUES = 100_000
_MOST_TEXT = 8 * LARGEST_FILE_BYTES  # with aliases written out
_DEEPEST = 40
_TOO_DEEP = f"this nests more than {_DEEPEST} levels deep"
_TOO_MANY = f"this holds or repeats too much: over {MOST_VALUES:,} values, or 8 MiB of text"
_NULLS = ("", "~", "null", "Null", "NULL")
_LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")  # as YAML counts lines
# YAML takes a value that begins with * for an alias. This finds one that has no alias's name.
_UNQUOTED_GLOB = re.compile(r"(?:^|[:-] +|[\[,] *)\*(?![\w-]+(?:$|[ ,\]}]))")

KeyPath = tuple[str | int, ...]


class Unquoted(str):
    """Text that stood without quotes, and so may be meant as a number or a truth value."""


@dataclass(frozen=True)
class SourceLine:
    where: str  # `job.yaml, line 7`
    folder: str  # what a relative path written there starts from


@dataclass
class Document:
    value: Any = None
    origins: dict[KeyPath, SourceLine] = field(default_factory=dict)

    def origin_of(self, path: KeyPath) -> SourceLine:
        """Where a key stands or, for a missing one, the nearest block around it."""
        return next(
            self.origins[p] for n in range(len(path), -1, -1) if (p := path[:n]) in self.origins
        )

    def graft(self, path: KeyPath, other: Document) -> None:
        """Put another document's value at `path`; None removes the key."""
        block = self.value
        for depth, key in enumerate(path[:-1], 1):
            if key not in block:
                block[key] = {}
                self.origins[path[:depth]] = other.origins[()]
            block = block[key]
            if not isinstance(block, dict):
                where = other.origins[()].where
                raise JobError(f"{where}: {dotted(path[:depth])} has no keys; set it as a whole.")
        if other.value is None:
            block.pop(path[-1], None)
        else:
            block[path[-1]] = other.value
        self.origins = {p: o for p, o in self.origins.items() if p[: len(path)] != path}
        self.origins.update({(*path, *p): origin for p, origin in other.origins.items()})


def dotted(path: KeyPath) -> str:
    return "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in path).lstrip(".")


def decode(data: bytes) -> str:
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", decode_text(data)).rstrip("\x1a")


def _plain_spaces(text: str, tabs: bool) -> str:
    """Normalise the white space that gives a line its structure, and leave values alone."""
    odd = "[ \u00a0\t]" if tabs else "[ \u00a0]"
    text = re.sub(f"(?m)^{odd}+", lambda m: m[0].replace("\u00a0", " ").expandtabs(8), text)
    text = re.sub(f"(?m)^( *(?:- +)?[\\w.-]+){odd}*:{odd}+", r"\1: ", text)
    text = re.sub(f"(?m)^( *-){odd}+", lambda m: re.sub(odd, " ", m[0]), text)
    return re.sub(f"(?m)(?<!{odd}){odd}+(?=#|$)", lambda m: " " * len(m[0]), text)


class _Loader(yaml.BaseLoader):
    """Refuses deep nesting early: the parser's time grows with the square of the depth."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= _DEEPEST:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token_class)

    def get_token(self) -> Any:
        if self.tokens_taken > 3 * MOST_VALUES:
            raise yaml.MarkedYAMLError(problem=_TOO_MANY, problem_mark=self.get_mark())
        return super().get_token()


def _compose(text: str) -> yaml.Node | None:
    def documents(text: str) -> list[yaml.Node]:
        found = yaml.compose_all(text, _Loader)
        return [node for node in found if node.value != ""]

    if "\u00a0" in text:
        text = _plain_spaces(text, tabs=False)
    try:
        found = documents(text)
    except yaml.YAMLError:
        # With both kinds of indent in one file, how wide a tab was meant to be is anyone's guess.
        mixed = re.search(r"(?m)^ +[^\s#]", text) and re.search(r"(?m)^ *\t\s*[^\s#]", text)
        if "\t" not in text or mixed:
            raise
        found = documents(_plain_spaces(text, tabs=True))
    if len(found) > 1:
        raise yaml.MarkedYAMLError(problem="a second document", problem_mark=found[1].start_mark)
    return found[0] if found else None


def parse(text: str, name: str, folder: str, *, numbered: bool = True) -> Document:
    def origin(line: int) -> SourceLine:
        return SourceLine(f"{name}, line {line + 1}" if numbered else name, folder)

    try:
        root = _compose(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        began = error.context_mark.line if error.context_mark else line
        context = f" ({error.context} from line {began + 1})" if began != line else ""
        lines = _LINE_BREAK.split(text)
        limit = error.problem in (_TOO_DEEP, _TOO_MANY)
        hint = "Simplify it." if limit else _hint(lines[min(line, len(lines) - 1)])
        raise JobError(f"{origin(line).where}: {error.problem}{context}. {hint}") from None
    except RecursionError:
        raise JobError(f"{name}: {_TOO_DEEP}. Simplify it.") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two from `"\UFFFFFFFF"`
        raise JobError(f"{name}: this is not a YAML text file.") from None
    document = Document(origins={(): origin(root.start_mark.line if root else 0)})
    if root is not None:
        document.value = _Reader(document, origin).read(root, ())
    return document


def _hint(line: str) -> str:
    if "\t" in line:
        return "Indent with spaces, not tabs."
    if _UNQUOTED_GLOB.search(line):
        return 'Put quotes around a value that begins with *, as in "*.pt".'
    if re.search(r"\{\w[\w.-]*\}", line):
        return 'Put quotes around a value with braces in it, as in "{images}/train".'
    return "Check the indentation and the quotes."


class _Reader:
    def __init__(self, document: Document, origin: Any) -> None:
        self._origins = document.origins
        self._origin = origin
        self._count = self._text = self._merging = 0

    def _refuse(self, node: yaml.Node, problem: str) -> JobError:
        return JobError(f"{self._origin(node.start_mark.line).where}: {problem}")

    def read(self, node: yaml.Node, path: KeyPath) -> Any:
        self._count_in(node)
        if len(path) + self._merging > _DEEPEST:
            raise self._refuse(node, f"{_TOO_DEEP}, or holds itself. Simplify it.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._item(item, (*path, index)) for index, item in enumerate(node.value)]
        text = self._whole_characters(node)
        return text if getattr(node, "style", None) else Unquoted(text)

    def _count_in(self, node: yaml.Node) -> None:
        self._count += 1
        self._text += len(node.value) if isinstance(node.value, str) else 0
        if self._count > MOST_VALUES or self._text > _MOST_TEXT:
            raise self._refuse(node, f"{_TOO_MANY}. Use fewer aliases.")

    def _whole_characters(self, node: yaml.Node) -> str:
        """Join surrogate pairs. JSON writes an emoji as two escapes, which YAML leaves apart."""
        text: str = node.value
        try:
            return (
                text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
            )
        except UnicodeError:
            raise self._refuse(node, "this holds half a character. Type it anew.") from None

    def _item(self, node: yaml.Node, path: KeyPath) -> Any:
        self._origins[path] = self._origin(node.start_mark.line)
        return self._placeholder(node) or self.read(node, path)

    def _placeholder(self, node: yaml.Node, prefix: str = "") -> str | None:
        """Return `{images}` as text. Without its quotes, YAML takes it for a block of one key."""
        if isinstance(node, yaml.MappingNode) and node.flow_style and len(node.value) == 1:
            key, value = node.value[0]
            is_name = isinstance(key.value, str) and key.value.startswith(prefix)
            if is_name and value.value == "" and not value.style:
                self._count_in(key)
                return f"{{{key.value}}}"
        return None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        block: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            key = key_node.value
            if not isinstance(key, str):
                raise self._refuse(key_node, "a key must be plain text. Check the braces.")
            self._text += len(key)
            key = self._whole_characters(key_node)
            if key == "<<":
                listed = isinstance(value_node, yaml.SequenceNode)
                for merged in reversed(value_node.value if listed else [value_node]):
                    if not isinstance(merged, yaml.MappingNode) or merged is node:
                        raise self._refuse(key_node, "`<<` must name another block of keys.")
                    self._merging += 1
                    block.update(self.read(merged, path))
                    self._merging -= 1
                continue
            if key in lines:
                problem = f"{dotted((*path, key))} is also on line {lines[key]}. Keep one of them."
                raise self._refuse(key_node, problem)
            lines[key] = key_node.start_mark.line + 1
            self._origins[(*path, key)] = self._origin(key_node.start_mark.line)
            value = self._placeholder(value_node, "params.") or self.read(value_node, (*path, key))
            block.pop(key, None)
            if not (isinstance(value, Unquoted) and value in _NULLS):
                block[key] = value
        return block
