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
from videoarray._jobs.carry import Carry, LoadedState, Signer, State
from videoarray._jobs.plan import RowRange
from videoarray._model.entries import VideoEntry
from videoarray._model.lazy import cached_property
from videoarray._model.wording import error_text

Code = tuple[Any, Any, Any] | bytes  # func, setup and carry, perhaps pickled
NETWORK_LIBRARIES = ("torch", "tensorflow", "jax", "onnxruntime", "tensorrt", "openvino", "mlx", "paddle")
LIVE = b""  # the data of a `State` that stands for the carry which this process has kept


class Model:
    """The user's `func`, together with what `setup` has made for it. Creating it runs `setup`."""

    def __init__(self, code: Code) -> None:
        functions: tuple[Any, Any, Any] = cloudpickle.loads(code) if isinstance(code, bytes) else code
        self._func, self._setup, self._make_carry = functions
        self._setup_results = [self._setup()] if self.has_setup else []  # the arguments after the batch
        self._kept: dict[str, Carry] = {}  # by the id of its video
        self._last_carry: Carry | None = None  # whose values the variables have now
        self._inherited: set[bytes] = set()  # the data of the states that a video has taken over here
        # By their data, states that were tried and await their use.
        self._loaded: dict[bytes, LoadedState] = {}

    def __call__(self, batch: Any, **keywords: Any) -> Any:
        return self._func(batch, *self._setup_results, **keywords)

    @property
    def has_setup(self) -> bool:
        return self._setup is not None

    def set_up_again(self) -> None:
        """Replace what `setup` has made. The old goes first, since a GPU may have no room for both."""
        if not self.has_setup:
            return
        self._setup_results = []
        self._loaded.clear()
        for cached in ("variables", "_reach"):
            vars(self).pop(cached, None)
        gc.collect()
        self._setup_results = [self._setup()]

    def objects(self) -> list[Any]:
        """What `setup` has made and what the variables hold, with the objects within those."""
        return [*objects_in(self._setup_results), *objects_in(self.variables.held())]

    @cached_property
    def _reach(self) -> Reach:
        """All that func, carry and the user's classes in the model refer to."""
        users_classes = filter(is_users, classes_in(self._setup_results))
        classes = {f"class {kind.__name__}": kind for kind in users_classes}
        roots = {"func": self._func, "carry": self._make_carry} | dict(sorted(classes.items()))
        return Reach(roots, imports_modules=True)

    @cached_property
    def variables(self) -> Variables:
        """Those of func, carry and the user's classes in the model. Changes count from its first use."""
        variables = Variables(self._reach, self._setup_results)
        variables.named = Reach({"setup": self._setup}).definitions() | variables.named
        return variables

    def may_run_network(self, video_functions: Sequence[Any]) -> bool:
        """True if a library for neural networks is loaded, and the code uses a library that may call it."""
        if not any(name in sys.modules for name in NETWORK_LIBRARIES):
            return False
        # `_reach` will not do. It also follows the methods of the model's classes, and imports modules, so it
        # would let the check of a resume allow a network's rounding where no network runs.
        reach = Reach({"code": [self._func, self._setup, self._make_carry, *video_functions]})
        classes = [base for kind in classes_in(self._setup_results) for base in kind.__mro__]
        packages = {package_of(value) for value in (*reach.values.values(), *classes) if not is_users(value)}
        packages |= {module.partition(".")[0] for module in reach.imports}
        return not packages <= {*STATELESS_PACKAGES, ""}  # OpenCV's functions name no package

    def keep(self, video: VideoEntry, carry: Carry) -> None:
        """Keep a carry for the next task of its video, in case that runs in this process."""
        self._kept[video.id] = carry

    def has_kept(self, video: VideoEntry) -> bool:
        return video.id in self._kept

    def usable_state(
        self, video: VideoEntry | None, state: State | None, signer: Signer | None
    ) -> State | None:
        """The latest state from which a video can go on here: the carry that was kept, `state`, or none.

        It loads `state` to find out, and warns if that fails. `video` is None if the store has no rows of it.
        """
        kept = self._kept.get(video.id) if video else None
        saved_stop = state.stop if state else 0
        if kept and kept.stop is not None and kept.stop >= saved_stop:
            return State(kept.stop, LIVE)
        if not (state and signer):
            return None
        try:
            self._loaded[state.data] = self._load(state, signer)
        except Exception as error:
            carries.say_replay(video, f"cannot be loaded ({error_text(error)})")
            return None
        return state

    def _load(self, state: State, signer: Signer) -> LoadedState:
        """Unpickle a state, unless `usable_state` has. That copy serves once, as `func` changes it."""
        loaded = self._loaded.pop(state.data, None)
        if loaded is None:
            loaded = carries.loads(state, signer, self._make_carry, self.variables)
        return loaded

    def carry_for(self, row_range: RowRange, signer: Signer | None) -> Carry:
        """The carry with which a range of rows begins: one in memory, one from a saved state, or a new one.

        The range's state must be one that `usable_state` has given. With no `signer`, no state is ever saved.
        Otherwise the variables now hold this carry's values, which `_last_carry` records.
        """
        state = row_range.state
        if state and state.data == LIVE:  # an earlier task of this video has left it in this process
            return self._kept.pop(row_range.entry.id)
        if not signer:  # so the variables need no watching
            first_warmup_row = row_range.start - len(row_range.before)
            return Carry(self._make_carry(), stop=first_warmup_row)
        if state and state.is_inherited:  # it has only the variables that the last finished video has left
            state = self._inherit_once(state)
        if state:
            self._last_carry = self._carry_from(state, signer)
        else:
            self._last_carry = Carry.new(self._make_carry, self.variables, snapshot={})
        return self._last_carry

    def _inherit_once(self, state: State) -> State | None:
        """An inherited state for the first video that this process begins with it, and None for later ones.

        Those go on from the variables as that video has left them, such as a counter of tracks.
        """
        if state.data in self._inherited:
            self._loaded.pop(state.data, None)
            return None
        self._inherited.add(state.data)
        return state

    def _carry_from(self, state: State, signer: Signer) -> Carry:
        """Set the variables from a state, and give its carry, or a new one if it holds only variables."""
        value, snapshot = self._load(state, signer)
        if value is None:
            return Carry.new(self._make_carry, self.variables, snapshot)
        self.variables.restore(snapshot)
        return Carry(value, state.stop, state.piece)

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
