"""The node for a call of a NumPy function that works frame by frame."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from videoarray._code.hashing import Hasher
from videoarray._expressions import reduction_kernels
from videoarray._expressions.labels import joint_labels
from videoarray._expressions.nodes.base import Expression, FingerprintContext
from videoarray._expressions.products import Product, can_multiply_in_parts
from videoarray._expressions.reductions import Reduction, is_plain, reduction_for
from videoarray._expressions.rules import VIEWS, AxisMap, NumpyCall, astype, subscripts_of
from videoarray._model.lazy import cached_property
from videoarray._planning.selecting import Numbers
from videoarray._runtime.blas import one_blas_thread

_BLAS_FUNCTIONS = (np.matmul, np.tensordot, np.einsum, np.linalg.norm)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation(Expression):
    """``function(*arguments, **keywords)``, with its operands at the `positions` among the arguments."""

    stored_name = "Operation"

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # with None in place of each operand
    keywords: Mapping[str, Any]
    positions: tuple[int, ...]
    axes: tuple[AxisMap, ...]  # for each operand

    def fingerprint(self, rows: Numbers, context: FingerprintContext) -> list[Any]:
        settings = (self.arguments, sorted(self.keywords.items()))
        return [getattr(self.function, "__name__", ""), context.hasher.of(settings)]

    def hash_functions(self, hasher: Hasher) -> None:
        hasher.of(self.function)  # it may wrap one of the user's

    def relabelled(self, operands: tuple[Expression, ...], preferred: Sequence[Expression]) -> Expression:
        return replace(self, operands=operands, **joint_labels([*preferred, *operands]))

    def without_widening(self) -> Expression:
        return self._under(lambda operation: operation._is_widening_cast)

    @property
    def dashboard_name(self) -> str | None:
        return None if self.function in VIEWS else str(self.function.__name__)

    @property
    def is_cheap(self) -> bool:
        """True if nothing but views and casts lie between it and a node that is no operation."""
        first_other = self._under(lambda operation: operation.function in (*VIEWS, astype))
        return not isinstance(first_other, Operation)

    def _under(self, is_skipped: Callable[["Operation"], bool]) -> Expression:
        """The first node, from this one down through first operands, that is no operation to be skipped."""
        node: Expression = self
        while isinstance(node, Operation) and is_skipped(node):
            node = node.operands[0]
        return node

    @property
    def _is_widening_cast(self) -> bool:
        """True for a cast from at most 16 bits to a larger dtype, in which no value changes."""
        if self.function is not astype:
            return False
        before, after = self.operands[0].dtype, self.dtype
        is_larger = before.itemsize <= 2 and before.itemsize < after.itemsize <= 8
        return is_larger and is_plain(before) and bool(np.can_cast(before, after))

    @cached_property
    def reduction(self) -> Reduction | None:
        """If it is a reduction that can be done a part at a time, the way to do that."""
        return reduction_for(self.function, self.operands[0], self.axes[0], self.keywords)

    @cached_property
    def product(self) -> Product | None:
        """If it is a product of floats with long sums, as with a basis of images, the way to tile it."""
        call = NumpyCall(
            self.function,
            self.arguments,
            dict(zip(self.positions, self.axes, strict=True)),
            dict(self.keywords),
        )
        subscripts = subscripts_of(call)
        if subscripts is None or len(self.operands) != 2 or self.masked or self.dtype.kind not in "fc":
            return None
        sizes = subscripts.sizes([operand.shape for operand in self.operands])
        term_count = math.prod(size for letter, size in sizes.items() if letter not in subscripts.output)
        dtypes = [self.dtype, *(operand.dtype for operand in self.operands)]
        if term_count <= reduction_kernels.FEW_ELEMENTS or not can_multiply_in_parts(dtypes):
            return None
        return Product((), self.dtype, False, subscripts)

    @cached_property
    def is_elementwise(self) -> bool:
        """True for a ufunc or a cast. Those can put their result into a buffer."""
        is_ufunc = isinstance(self.function, np.ufunc) and not self.function.signature
        return is_ufunc or self.function is astype

    def arguments_with(self, operand_values: Iterable[Any]) -> list[Any]:
        """The function's arguments, with these values in place of the operands."""
        arguments = list(self.arguments)
        for position, value in zip(self.positions, operand_values, strict=True):
            arguments[position] = value
        return arguments

    def apply(self, inputs: Sequence[Any], out: NDArray[Any] | None = None) -> Any:
        """The result for tiles or whole frames of its operands.

        If `out` is given, the result is put there.
        """
        if self.reduction:
            result = self.reduction.result(self.reduction.of(inputs[0]), self.dtype)
            if not self.keywords.get("keepdims"):
                result = result.squeeze(self.reduction.axes)
        elif self.function in _BLAS_FUNCTIONS:
            with one_blas_thread():
                result = self.function(*self.arguments_with(inputs), **self.keywords)
        elif out is None or not self.is_elementwise:
            result = self.function(*self.arguments_with(inputs), **self.keywords)
        elif self.function is astype:
            result = inputs[0]  # the copy into `out` casts it
        else:
            return self.function(*self.arguments_with(inputs), **self.keywords, out=out)
        if out is None:
            return result
        np.copyto(out, result, casting="unsafe")
        return out
