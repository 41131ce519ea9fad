"""Reads the text of a PTX module that has one kernel, as Triton's have."""

import re
from dataclasses import dataclass
from itertools import count
from pathlib import PurePath
from typing import NamedTuple


class Unsupported(BaseException):
    """The emulator lacks something. No `except Exception` may take that for a kernel's fault."""


class Address(NamedTuple):
    base: str
    offset: str


class Vector(tuple[str, ...]):
    """Registers in braces."""


Operand = str | Address | Vector


@dataclass
class Statement:
    guard: str | None
    """A predicate register, after a "!" if it is negated."""
    opcode: str
    operands: list[Operand]
    scope: int
    """The innermost braces. Inline assembly repeats its labels, each time in a scope of its own."""
    source: str
    """The Python file and line that the statement was compiled from."""


@dataclass
class Entry:
    name: str
    parameters: dict[str, str]
    """Each parameter's type, by its name."""
    threads: int
    statements: list[Statement]
    labels: dict[tuple[int, str], int]
    """The index of the statement after each label, by the label's scope and name."""

    def target_of(self, branch: Statement) -> int:
        (label,) = branch.operands
        scope = branch.scope if (branch.scope, label) in self.labels else 0
        return self.labels[scope, label]


_HEAD = re.compile(r"\.entry (?P<name>\w+)\((?P<parameters>[^)]*)\)\s*\.reqntid (?P<threads>\d+)")
_PARAMETER = re.compile(r"\.param \.(\w+)[^,]* (\w+)")
_FILE = re.compile(r'\.file\s+(\d+) "([^"]*)"')
_ITEM = re.compile(
    r"""
      \.loc \s+ (?P<file>\d+) \s+ (?P<line>\d+) .*
    | (?P<label>[\w$]+) :
    | (?P<brace>[{}])
    | \. [^;]* ;  # a declaration
    | (?: @ (?P<guard>\S+) \s+ )? (?P<opcode>[\w.:]+) (?P<operands>[^;]*) ;
    """,
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{([^}]*)\}|\[\s*([^\s+\]]+)\s*\+?\s*([^\s\]]*)\s*\]|([^\s,|]+)")


def parse(ptx: str) -> Entry:
    files = {number: PurePath(path).name for number, path in _FILE.findall(ptx)}
    text = re.sub(r"//.*", "", ptx)
    head = _HEAD.search(text)
    parameters = {name: kind for kind, name in _PARAMETER.findall(head["parameters"])}
    entry = Entry(head["name"], parameters, int(head["threads"]), [], {})

    scopes = []
    new_scopes = count()
    source = "?"
    for item in _ITEM.finditer(text, text.index("{", head.end())):
        if item["opcode"]:
            operands = [_operand(*groups) for groups in _OPERAND.findall(item["operands"])]
            statement = Statement(item["guard"], item["opcode"], operands, scopes[-1], source)
            entry.statements.append(statement)
        elif item["file"]:
            source = f"{files[item['file']]}:{item['line']}"
        elif item["label"]:
            entry.labels[scopes[-1], item["label"]] = len(entry.statements)
        elif item["brace"] == "{":
            scopes.append(next(new_scopes))
        elif item["brace"] == "}":
            scopes.pop()
            if not scopes:
                break
    return entry


def _operand(vector: str, base: str, offset: str, scalar: str) -> Operand:
    if vector:
        return Vector(vector.replace(",", " ").split())
    return Address(base, offset or "0") if base else scalar
