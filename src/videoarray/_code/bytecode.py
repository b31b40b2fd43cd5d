"""What a function reads, changes and imports, from its bytecode. A notebook's function may have no source."""

import contextlib
import dis
from collections.abc import Iterator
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

Instruction = tuple[str, Any]  # an operation and its argument. Stored hashes come from their repr
JUMP_PREFIX = "to "  # marks the operations whose argument is a jump's target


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
    """What the code does, in a form that does not depend on how its source is laid out.

    A jump's target is a position in this list. The last item lists the targets of the exception handlers.
    """
    bytecode = dis.Bytecode(code)
    steps: list[Instruction] = []
    position_by_offset = {}
    for instruction in bytecode:
        position_by_offset[instruction.offset] = len(steps)
        operation = _plain_operation(instruction.opname)
        is_constant = instruction.opcode in dis.hasconst
        argument = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
        if instruction.opcode in dis.hasjrel:
            steps.append((JUMP_PREFIX + operation, argument))
        elif _is_joined(operation):
            first, second, _ = operation.split("_FAST")
            steps += zip((f"{first}_FAST", f"{second.strip('_')}_FAST"), argument, strict=True)
        elif operation == "STORE_NAME" and argument in ("__doc__", "__firstlineno__"):
            steps.pop()  # the load of the value that is stored
        elif operation not in IGNORED:
            steps.append((operation, argument))

    for position, (operation, argument) in enumerate(steps):
        if operation.startswith(JUMP_PREFIX):
            steps[position] = (operation, position_by_offset[argument])
    exception_table = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = {(position_by_offset[entry.target], entry.depth) for entry in exception_table}
    return [*steps, ("handlers", tuple(sorted(handlers)))]


def _plain_operation(opname: str) -> str:
    """The name of an operation without the variants that the compiler chooses for speed."""
    return opname.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_METHOD", "LOAD_ATTR")


def _is_joined(opname: str) -> bool:
    """True for two instructions of one line that the compiler has joined, as in LOAD_FAST_LOAD_FAST."""
    return opname.count("_FAST") == 2


def code_hash(code: CodeType) -> str:
    """A hash that is the same whatever the comments, the line numbers and the file's name."""

    def with_stable_repr(argument: Any) -> Any:
        if isinstance(argument, frozenset):  # its order differs between processes
            return sorted(map(ascii, argument))
        if isinstance(argument, CodeType):
            return code_hash(argument)
        return argument

    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steps = [(operation, with_stable_repr(argument)) for operation, argument in instructions(code)]
    return digest_of((parameter_names, code.co_argcount), steps)


def references(code: CodeType) -> Iterator[Load | Import]:
    """What the code reads by name and what it imports, in order, also in the functions that it defines."""
    steps = instructions(code)
    for position, (operation, argument) in enumerate(steps):
        if isinstance(argument, CodeType):
            yield from references(argument)
        elif operation == "IMPORT_NAME":  # the two steps before it load its other arguments
            _, leading_dots = steps[position - 2]
            _, members = steps[position - 1]
            yield Import("." * leading_dots + argument, members or ())
        elif operation in LOADS:
            attributes = _attributes_loaded_from(steps, position + 1)
            yield Load(argument, is_global=operation != "LOAD_DEREF", attributes=attributes)


def _attributes_loaded_from(steps: list[Instruction], start: int) -> tuple[str, ...]:
    """The names in the chain ``.a.b.c`` that begins at this step, if one does."""
    attributes = []
    for position in range(start, len(steps)):
        operation, argument = steps[position]
        if operation != "LOAD_ATTR":
            break
        attributes.append(argument)
    return tuple(attributes)


def names_in(code: CodeType) -> set[str]:
    """The names of the globals and attributes that the code uses, also in the functions that it defines."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def writes(code: CodeType) -> Writes:
    """What the code changes by its name, also in the functions that it defines.

    In ``counts[key].append(1)`` the load of ``counts`` and that of ``append`` begin at the same place in the
    source, which tells whose method it is. A change through another name for the same value is not found.
    """
    changes = Writes(globals=set(), cells=set(), stored_into=set(), mutated=set(), attributes=set())
    steps = [step for step in dis.get_instructions(code) if step.opname not in IGNORED]
    name_loaded_at = {_start(step): step.argval for step in steps if step.opname in LOADS}
    for position, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            changes.globals.add(step.argval)
        elif step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            changes.cells.add(step.argval)
        elif step.opname == "STORE_ATTR" and not _is_self(steps[position - 1]):
            changes.attributes.add(step.argval)
        elif _loads_attribute(step, MUTATING_METHODS) and _start(step) in name_loaded_at:
            changes.mutated.add(name_loaded_at[_start(step)])
        for target in _store_targets(code, steps, position):
            if _start(target) in name_loaded_at:
                changes.stored_into.add(name_loaded_at[_start(target)])

    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for names, inner_names in zip(changes, writes(constant), strict=True):
                names.update(inner_names)
    changes.cells.intersection_update(code.co_freevars)  # its other cells last for one call only
    return changes


def _store_targets(code: CodeType, steps: list[dis.Instruction], position: int) -> list[dis.Instruction]:
    """If the step at `position` writes into some values, an instruction from the expression of each."""
    step = steps[position]
    if step.opname in ITEM_STORES:  # ``target[key] = ...``
        return [step]
    if _loads_attribute(step, FILLING_FUNCTIONS):  # ``np.copyto(target, ...)``
        return [steps[position + 1]]
    loads_keywords = step.opname == "KW_NAMES" or (
        step.opname == "LOAD_CONST" and steps[position + 1].opname == "CALL_KW"
    )
    if loads_keywords:  # ``f(..., out=target)``
        return _output_arguments(code.co_consts[step.arg or 0], steps[:position])
    return []


def _loads_attribute(step: dis.Instruction, names: set[str]) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in names


def _start(step: dis.Instruction) -> tuple[int, int]:
    """The line and the column at which an instruction's expression begins."""
    positions = step.positions or dis.Positions()
    return positions.lineno or 0, positions.col_offset or 0


def _output_arguments(keywords: tuple[str, ...], before_call: list[dis.Instruction]) -> list[dis.Instruction]:
    """The last instruction of each keyword argument of a call that names an output, such as ``out=``.

    It walks back from the call. The first instruction that begins earlier in the source than an argument does
    is the last of the argument before it.
    """
    outputs = []
    backwards = reversed(before_call)
    argument: dis.Instruction | None = next(backwards)
    for keyword in reversed(keywords):
        if argument is None:
            break
        if keyword in OUTPUT_KEYWORDS:
            outputs.append(argument)
        argument_start = _start(argument)
        argument = next((step for step in backwards if _start(step) < argument_start), None)
    return outputs


def _is_self(step: dis.Instruction) -> bool:
    """True for a load of ``self``, which may be joined with the load before it."""
    name = step.argval[-1] if _is_joined(step.opname) else step.argval
    return step.opname.startswith("LOAD_") and name == "self"


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The values of the variables that a function shares with the one that defined it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def defaults_of(function: FunctionType) -> dict[str, Any]:
    """The default values of a function's parameters, sorted by name."""
    code = function.__code__
    positional_names = code.co_varnames[: code.co_argcount]
    # The defaults are those of the last parameters.
    defaults = dict(zip(reversed(positional_names), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return dict(sorted(defaults.items()))
