"""The user's code in one process: what `setup` has made there, and the carries that share its variables."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from videoarray._code.counters import classes_in
from videoarray._code.libraries import package_of
from videoarray._code.reach import Reach, is_users
from videoarray._code.statelessness import STATELESS_PACKAGES
from videoarray._code.values import objects_in
from videoarray._code.variables import Variables
from videoarray._jobs import carry as carries
from videoarray._jobs.carry import Carry, Signer, State
from videoarray._jobs.plan import RowRange
from videoarray._model.lazy import cached_property
from videoarray._model.pieces import Entry
from videoarray._model.wording import error_text

Code = tuple[Any, Any, Any] | bytes  # func, setup and carry, perhaps pickled
NETWORK_LIBRARIES = ("torch", "tensorflow", "jax", "onnxruntime", "tensorrt", "openvino", "mlx", "paddle")
LIVE = b""  # the data of a `State` that stands for the carry which this process has kept


class Model:
    """Calls `func` with what `setup` has made, which it makes at once."""

    def __init__(self, code: Code) -> None:
        self._func, self._setup, self._make_carry = (
            cloudpickle.loads(code) if isinstance(code, bytes) else code
        )
        self._made = [self._setup()] if self.has_setup else []
        self._kept: dict[str, Carry] = {}  # by the id of its video
        self._last_carry: Carry | None = None
        self._inherited: set[bytes] = set()  # the states that a video has taken over here

    def __call__(self, batch: Any, **keywords: Any) -> Any:
        return self._func(batch, *self._made, **keywords)

    @property
    def has_setup(self) -> bool:
        return self._setup is not None

    def set_up_again(self) -> None:
        """Replace what `setup` has made. The old goes first, since a GPU may have no room for both."""
        if self.has_setup:
            self._made = []
            vars(self).pop("variables", None)
            gc.collect()
            self._made = [self._setup()]

    def objects(self) -> list[Any]:
        """What `setup` has made and what the variables hold, with the objects within those."""
        return [*objects_in(self._made), *objects_in(self.variables.held())]

    @cached_property
    def variables(self) -> Variables:
        """Those of func, carry and the user's classes in the model. Changes count from its first use."""
        classes = {f"class {kind.__name__}": kind for kind in classes_in(self._made) if is_users(kind)}
        roots = {"func": self._func, "carry": self._make_carry} | dict(sorted(classes.items()))
        variables = Variables(Reach(roots, imports_modules=True), self._made)
        variables.named = Reach({"setup": self._setup}).definitions() | variables.named
        return variables

    def may_run_network(self, video_functions: Sequence[Any]) -> bool:
        """True if a library for neural networks is loaded, and the code uses a library that may call it."""
        if not any(name in sys.modules for name in NETWORK_LIBRARIES):
            return False
        reach = Reach({"code": [self._func, self._setup, self._make_carry, *video_functions]})
        kinds = [base for kind in classes_in(self._made) for base in kind.__mro__]
        packages = {package_of(value) for value in (*reach.values.values(), *kinds) if not is_users(value)}
        packages |= {module.partition(".")[0] for module in reach.imports}
        return not packages <= {*STATELESS_PACKAGES, ""}  # OpenCV's functions name no package

    def keep(self, entry: Entry, carry: Carry) -> None:
        """Keep a carry for the next task of its video, in case that runs in this process."""
        self._kept[entry["id"]] = carry

    def has_kept(self, entry: Entry) -> bool:
        return entry["id"] in self._kept

    def usable_state(self, entry: Entry, state: State | None, signer: Signer | None) -> State | None:
        """The latest state from which a video can go on here: the carry that was kept, `state`, or none."""
        kept = self._kept.get(entry.get("id", "none"))
        if kept and kept.stop is not None and kept.stop >= (state.stop if state else 0):
            return State(kept.stop, LIVE)
        if not (state and signer):
            return None
        try:
            carries.loads(state, signer, self._make_carry, self.variables)
        except Exception as error:
            carries.say_replay(entry, f"cannot be loaded ({error_text(error)})")
            return None
        return state

    def carry_for(self, stretch: RowRange, signer: Signer | None) -> Carry:
        """The carry with which a stretch begins. Its state must be a `usable_state`."""
        state = stretch.state
        if state and state.data == LIVE:
            return self._kept.pop(stretch.entry["id"])
        if not signer:
            return Carry(self._make_carry(), stretch.start - len(stretch.before))
        if state and state.is_inherited and state.data in self._inherited:
            state = None
        elif state and state.is_inherited:
            self._inherited.add(state.data)
        value, snapshot = (
            carries.loads(state, signer, self._make_carry, self.variables) if state else (None, {})
        )
        if state and value is not None:
            self.variables.restore(snapshot)
            self._last_carry = Carry(value, state.stop, state.piece)
        else:
            self._last_carry = Carry.new(self._make_carry, self.variables, snapshot)
        return self._last_carry

    @contextlib.contextmanager
    def variables_of(self, carry: Carry) -> Iterator[None]:
        """A block in which the variables are as this carry left them.

        The videos on a worker take turns. One that is resumed sets a counter back, which must not touch the
        others.
        """
        if carry is not self._last_carry:
            self.variables.restore(carry.snapshot)
        self._last_carry = carry
        yield
        carry.snapshot = self.variables.current()
