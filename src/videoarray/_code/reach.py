"""All that the user's code can reach, short of looking into a library."""

import builtins
import contextlib
import importlib.util
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from videoarray._code import libraries, values
from videoarray._code.bytecode import Import, Load, closure_of, defaults_of, names_in, references, writes
from videoarray._code.sources import find_source

LOGGING_METHODS = {("append",), ("add",), ("extend",)}
UNSET = object()  # the value of a variable that has none yet


@dataclass(frozen=True, eq=False)
class Variable:
    """A global, a closure's variable, or an attribute of a class or a function.

    A default argument, or the object that is `func` itself, cannot be assigned. It is its own `holder`.
    """

    holder: Any
    key: str | None

    def get(self) -> Any:
        if self.key is None:
            return self.holder
        if isinstance(self.holder, CellType):
            with contextlib.suppress(ValueError):
                return self.holder.cell_contents
            return UNSET
        return (self.holder if isinstance(self.holder, dict) else vars(self.holder)).get(self.key, UNSET)

    def set(self, value: Any) -> None:
        if self.key is None:
            raise ValueError("it can only be changed in place")
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class Reach:
    """Walks from some named `roots` through the user's functions, classes, objects and containers.

    Its names are the same in every process that runs the same code. With `imports_modules`, it also imports
    and walks those of the user's modules that functions import when they run.
    """

    def __init__(self, roots: Mapping[str, Any], *, imports_modules: bool = False) -> None:
        self._imports_modules = imports_modules
        self.values: dict[str, Any] = {}  # all but numbers and texts, each by the first name that leads to it
        self.variables: dict[str, Variable] = {}
        self.imports: set[str] = set()  # the modules that functions import when they run
        self.names_used: set[str] = set()  # of all the globals and attributes in its functions
        self._names: dict[Any, str] = {}  # of the variables, by the id of their holder and their key
        self._assigned: set[str] = set()
        self._read: set[str] = set()  # otherwise than to add to a log
        self._assigned_attributes: set[str] = set()
        self._uses: Counter[str] = Counter()
        self._seen: set[int] = set()
        self._waiting: deque[tuple[str, Any]] = deque()
        for name, root in roots.items():
            self._variable(name, root, None)
        while self._waiting:
            self._visit(*self._waiting.popleft())
        self._note_assigned_attributes()

    @property
    def logs(self) -> set[str]:
        """The names of the lists and sets that the code only adds to. Those cannot change a row."""
        unread = self.variables.keys() - self._read
        return {name for name in unread if type(self.variables[name].get()) in (list, set, deque)}

    @property
    def assigned(self) -> set[str]:
        """The names of the variables that the code is seen to change."""
        return self._assigned - self.logs

    def definitions(self) -> dict[str, Any]:
        """The user's classes and functions by their own names, unless they share one."""
        found = [value for value in self.values.values() if is_definition(value)]
        counts = Counter(value.__name__ for value in found)  # cloudpickle loses the rest of a class's name
        return {value.__name__: value for value in found if counts[value.__name__] == 1}

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} ({self._uses[name]})"

    def _variable(self, name: str, holder: Any, key: str | None, *, is_read: bool = True) -> str:
        """Note a variable, and give its unique name."""
        if (id(holder), key) not in self._names:
            self._names[id(holder), key] = name = self._unique(name)
            self.variables[name] = Variable(holder, key)
        name = self._names[id(holder), key]
        if is_read or type(self.variables[name].get()) not in (list, set, deque):
            self._read.add(name)
            self._waiting.append((name, self.variables[name].get()))
        return name

    def _follow(self, named: Iterable[tuple[str, Any]]) -> None:
        self._waiting.extend((name, value) for name, value in named if type(value) not in values.SCALARS)

    def _visit(self, name: str, value: Any) -> None:
        if type(value) in values.SCALARS or value is UNSET or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.values[self._unique(f"the value of {name}")] = value
        if isinstance(value, FunctionType):
            self._function(name, value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._follow([(name, getattr(value, "__func__", None))])
            if not isinstance(value.__self__, ModuleType) and hasattr(value.__self__, value.__name__):
                self._variable(f"{name}.__self__", value.__self__, None)
        elif isinstance(value, partial):
            for key, item in [("func", value.func), *enumerate(value.args), *sorted(value.keywords.items())]:
                self._variable(f"{name}.{key}", item, None)
        elif isinstance(value, staticmethod | classmethod | property):
            self._follow((name, getattr(value, part, None)) for part in ("__func__", "fget", "fset"))
        elif isinstance(value, type | ModuleType):
            self._namespace(value)
        else:
            self._object(name, value)

    def _function(self, name: str, function: FunctionType) -> None:
        if not is_users(function):  # it may be a decorator's wrapper
            wrapped = filter(callable, closure_of(function).values())
            self._follow((name, item) for item in wrapped if _may_lead_elsewhere(item, function))
            return
        code, scope, module = function.__code__, function.__globals__, function.__globals__.get("__name__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        changes = writes(code)
        self.names_used |= names_in(code)
        self._assigned_attributes |= changes.attributes
        for key in sorted(changes.globals):
            self._assigned.add(self._variable(f"{module}.{key}", scope, key))
        for key in sorted(changes.cells):
            self._assigned.add(self._variable(key, cells[key], key))
        for key, value in defaults_of(function).items():
            self._variable(f"{function.__name__}.{key}", value, None)
        for key in sorted(vars(function).keys() - {"__wrapped__"}):
            self._variable(f"{function.__name__}.{key}", function, key)
        for reference in references(code):
            if isinstance(reference, Import):
                self._import(reference, scope.get("__package__"))
            elif reference.is_global and reference.name not in scope:
                self._follow([(reference.name, getattr(builtins, reference.name, None))])
            elif reference.is_global or reference.name in cells:
                holder = scope if reference.is_global else cells[reference.name]
                label = f"{module}.{reference.name}" if reference.is_global else reference.name
                variable = self._load(label, holder, reference)
                is_mutated = reference.name in changes.mutated and variable is not None
                if variable and (is_mutated or reference.name in changes.stored_into):
                    self._assigned.add(variable)

    def _import(self, statement: Import, package: str | None) -> None:
        with contextlib.suppress(Exception):  # the function's own import will say so, if it comes to that
            self.imports.add(name := importlib.util.resolve_name(statement.module, package))
            if self._imports_modules and find_source(name):
                module = importlib.__import__(name, fromlist=statement.members or ("__name__",))
                if not statement.members:
                    self._follow([(name, module)])
                for key in statement.members:
                    self._load(name, {name: module}, Load(name, True, (key,)))

    def _load(self, name: str, holder: Any, load: Load) -> str | None:
        """Follow ``module.module.member``. It gives the name of the variable, if that is the user's."""
        key, attributes = load.name, load.attributes
        value = Variable(holder, key).get()
        while isinstance(value, ModuleType) and attributes:
            holder, key, attributes = value, attributes[0], attributes[1:]
            name = f"{holder.__name__}.{key}"
            value = getattr(holder, key, UNSET)
        if not isinstance(holder, ModuleType):
            return self._variable(name, holder, key, is_read=attributes not in LOGGING_METHODS)
        if is_users(holder):
            return self._variable(name, vars(holder), key, is_read=attributes not in LOGGING_METHODS)
        self._follow([(holder.__name__, holder), (name, value)])
        return None

    def _namespace(self, namespace: type | ModuleType) -> None:
        if not is_users(namespace):
            return
        holder = vars(namespace) if isinstance(namespace, ModuleType) else namespace
        for key, member in sorted(vars(namespace).items()):
            is_descriptor = isinstance(namespace, type) and hasattr(type(member), "__get__")
            if isinstance(member, FunctionType | staticmethod | classmethod | property):
                self._follow([(f"{namespace.__name__}.{key}", None if "__annotate" in key else member)])
            elif not values.is_pythons_own(key) and not is_descriptor:
                self._variable(f"{namespace.__name__}.{key}", holder, key)
        self._follow((base.__name__, base) for base in getattr(namespace, "__bases__", ()))

    def _object(self, name: str, value: Any) -> None:
        if isinstance(value, values.SEQUENCES) and not set(map(type, value)) <= values.SCALARS:
            self._follow((f"{name}[{at}]", item) for at, item in enumerate(value))
        elif isinstance(value, values.SETS):
            self._follow((f"an item of {name}", item) for item in value)
        elif isinstance(value, values.MAPPINGS):
            self._follow((f"{name}[{at}]", item) for at, item in enumerate(list(value.values())))
            self._follow([(name, getattr(value, "default_factory", None))])
        if is_users(value):
            self._follow([(type(value).__name__, type(value))])
            self._follow((f"{name}.{key}", item) for key, item in values.attributes_of(value).items())
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            self._follow([(name, vars(value)["__wrapped__"])])

    def _note_assigned_attributes(self) -> None:
        """``cls.count += 1`` and ``type(self).count += 1`` are known only by the attribute's name."""
        for name, variable in list(self.variables.items()):
            if isinstance(variable.holder, type) and variable.key in self._assigned_attributes:
                self._assigned.add(name)
            elif name in self._assigned and is_definition(value := variable.get()):
                for key in sorted(self._assigned_attributes - vars(value).keys()):  # the job may create it
                    self._assigned.add(self._variable(f"{value.__name__}.{key}", value, key))


def _may_lead_elsewhere(item: Any, wrapper: FunctionType) -> bool:
    """False for a decorator's own objects. A function among them may be a further wrapper."""
    return isinstance(item, FunctionType) or libraries.package_of(item) != libraries.package_of(wrapper)


def is_users(value: Any) -> bool:
    """True for code that is walked: all but that of an installed library or of a large package."""
    path = libraries.file_of(value)
    return path is None or not (libraries.is_installed_file(path) or libraries.is_in_large_package(path))


def is_definition(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and is_users(value)
