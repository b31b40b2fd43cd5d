"""What a function reads, changes and imports, from its bytecode. A notebook's function may have no source."""

import contextlib
import dis
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from videoarray._model.identity import digest_of

# These instructions come and go with the layout of lines, and with what else is in a notebook's cell.
IGNORED = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"}
LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
ITEM_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR", "DELETE_ATTR"}
# The methods by which lists, dicts, sets, deques and arrays change in place.
MUTATING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "fill", "insert", "pop"),
    *("popitem", "popleft", "put", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
}
# NumPy's functions that write into their first argument, and the keywords that name where a result goes.
FILLING_FUNCTIONS = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
OUTPUT_KEYWORDS = {"out", "output", "dst"}

Instruction = tuple[str, Any]


class Load(NamedTuple):
    """A read of a global or of a closure's variable, as in ``name.attribute.attribute``."""

    name: str
    is_global: bool
    attributes: tuple[str, ...]


class Import(NamedTuple):
    """An import statement. A relative `module` begins with dots."""

    module: str
    members: tuple[str, ...]


class Writes(NamedTuple):
    """The names of what some code changes."""

    globals: set[str]  # ``global name; name = ...``
    cells: set[str]  # ``nonlocal name; name = ...``
    stored_into: set[str]  # ``name[key] = ...``, ``name.attribute = ...`` and ``f(out=name)``
    mutated: set[str]  # ``name.append(...)`` and the like
    attributes: set[str]  # ``anything.name = ...`` and ``+=``, but not ``self.name = ...``


def instructions(code: CodeType) -> list[Instruction]:
    """What the code does, in a form that does not depend on how its source is laid out."""
    found: list[Instruction] = []
    places, bytecode = {}, dis.Bytecode(code)
    for step in bytecode:
        places[step.offset] = len(found)
        name = step.opname.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_METHOD", "LOAD_ATTR")
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.hasjrel:
            found.append((f"to {name}", value))
        elif name.count("_FAST") == 2:  # two instructions of one line, joined
            found += zip((f"{half.strip('_')}_FAST" for half in name.split("_FAST")[:2]), value, strict=True)
        elif name == "STORE_NAME" and value in ("__doc__", "__firstlineno__"):
            found.pop()
        elif name not in IGNORED:
            found.append((name, value))
    handlers = {(places[entry.target], entry.depth) for entry in bytecode.exception_entries}  # type: ignore[attr-defined]
    found = [(name, places[value] if name.startswith("to ") else value) for name, value in found]
    return [*found, ("handlers", tuple(sorted(handlers)))]


def code_hash(code: CodeType) -> str:
    """A hash that is the same whatever the comments, the line numbers and the file's name."""

    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(ascii, value))
        return code_hash(value) if isinstance(value, CodeType) else value

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_argcount
    return digest_of(parameters, [(name, constant(value)) for name, value in instructions(code)])


def references(code: CodeType) -> Iterator[Load | Import]:
    """What the code reads by name and what it imports, in order, also in the functions that it defines."""
    steps = instructions(code)
    for at, (action, value) in enumerate(steps):
        if isinstance(value, CodeType):
            yield from references(value)
        elif action == "IMPORT_NAME":
            level, members = steps[at - 2][1], steps[at - 1][1]
            yield Import("." * level + value, members or ())
        elif action in LOADS:
            following = (steps[later] for later in range(at + 1, len(steps)))
            attributes = takewhile(lambda step: step[0] == "LOAD_ATTR", following)
            yield Load(value, action != "LOAD_DEREF", tuple(name for _, name in attributes))


def names_in(code: CodeType) -> set[str]:
    """The names of the globals and attributes that the code uses, also in the functions that it defines."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def writes(code: CodeType) -> Writes:
    """What the code changes by its name, also in the functions that it defines.

    In ``counts[key].append(1)`` the load of ``counts`` and that of ``append`` begin at the same place in the
    source, which tells whose method it is. A change through another name for the same value is not found.
    """
    found = Writes(set(), set(), set(), set(), set())
    steps = [step for step in dis.get_instructions(code) if step.opname not in IGNORED]
    name_at = {_start(step): step.argval for step in steps if step.opname in LOADS}
    for at, step in enumerate(steps):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        targets = []
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.globals.add(step.argval)
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            found.cells.add(step.argval)
        elif step.opname in ITEM_STORES:
            targets = [step]
        elif is_attribute and step.argval in FILLING_FUNCTIONS:
            targets = [steps[at + 1]]
        elif step.opname == "KW_NAMES" or (step.opname == "LOAD_CONST" and steps[at + 1].opname == "CALL_KW"):
            targets = _output_arguments(code.co_consts[step.arg or 0], steps[:at])
        found.stored_into.update(name_at[_start(target)] for target in targets if _start(target) in name_at)
        if is_attribute and step.argval in MUTATING_METHODS and _start(step) in name_at:
            found.mutated.add(name_at[_start(step)])
        if step.opname == "STORE_ATTR" and not _is_self(steps[at - 1]):
            found.attributes.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for names, more in zip(found, writes(inner), strict=True):
                names.update(more)
    found.cells.intersection_update(code.co_freevars)
    return found


def _start(step: dis.Instruction) -> tuple[int, int]:
    """The line and the column at which an instruction's expression begins."""
    positions = step.positions or dis.Positions()
    return positions.lineno or 0, positions.col_offset or 0


def _output_arguments(keywords: tuple[str, ...], before: list[dis.Instruction]) -> list[dis.Instruction]:
    """The last instruction of each argument such as ``out=``. Those of the next argument begin later."""
    found, earlier = [], reversed(before)
    argument: dis.Instruction | None = next(earlier)
    for keyword in reversed(keywords):
        if argument is None:
            break
        if keyword in OUTPUT_KEYWORDS:
            found.append(argument)
        start = _start(argument)
        argument = next((step for step in earlier if _start(step) < start), None)
    return found


def _is_self(step: dis.Instruction) -> bool:
    """True for a load of ``self``, which may be joined with the load before it."""
    name = step.argval[-1] if step.opname.count("_FAST") == 2 else step.argval
    return step.opname.startswith("LOAD_") and name == "self"


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The values of the variables that a function shares with the one that defined it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def defaults_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    return dict(sorted((defaults | (function.__kwdefaults__ or {})).items()))
