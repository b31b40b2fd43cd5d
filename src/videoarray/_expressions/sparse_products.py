"""The product of frames with a sparse matrix of SciPy's, such as one with a column for each cell.

The matrix becomes plain arrays, which are constants of the expression like any other. SciPy then multiplies
only the pixels that the matrix has entries for.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class SparseWeights(NamedTuple):
    """A sparse matrix in CSR form, with a row for each of its sums and a column for each of the `pixels`."""

    pixels: NDArray[Any]  # those that any entry is for
    data: NDArray[Any]
    indices: NDArray[Any]
    indptr: NDArray[Any]

    @classmethod
    def of(cls, matrix: Any, summed_axis: int) -> "SparseWeights":
        """The weights of a sparse matrix or vector in any format.

        Duplicates stay apart, since their sum could overflow the matrix's dtype.
        """
        entries = matrix.tocoo()
        pixels, indices = np.unique(entries.coords[summed_axis], return_inverse=True)
        if matrix.ndim == 1:
            sum_count, sums = 1, np.zeros(len(indices), int)
        else:
            sum_count, sums = matrix.shape[1 - summed_axis], entries.coords[1 - summed_axis]
        order = np.lexsort((indices, sums))  # so that all formats have the same fingerprint
        indptr = np.searchsorted(sums[order], np.arange(sum_count + 1))
        return cls(pixels.astype(np.int64), entries.data[order], indices[order], indptr)

    def with_a_row_for_each(self, length: int, dtype: Any) -> Any:
        """SciPy's matrix, with a row for each element of the summed axis and a column for each sum."""
        import scipy.sparse

        arrays = (self.data.astype(dtype), self.pixels[self.indices], self.indptr)
        return scipy.sparse.csc_array(arrays, shape=(length, len(self.indptr) - 1)).tocsr()


def is_sparse(item: Any) -> bool:
    """True for a sparse array or matrix of SciPy's. Whoever has one has imported SciPy."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(item))


def sparse_product(
    array: Any, pixels: Any, data: Any, indices: Any, indptr: Any, *, axis: int, keeps_axis: bool
) -> Any:
    """Multiply an `axis` of an array by `SparseWeights`. Their sums take its place, if it `keeps_axis`.

    Fingerprints record this function's name, so it must keep it.
    """
    import scipy.sparse

    matrix = scipy.sparse.csr_array((data, indices, indptr), shape=(len(indptr) - 1, len(pixels)))
    chosen = np.moveaxis(array, axis, 0)[pixels]  # `np.take` would first copy all of a strided array
    other_shape = chosen.shape[1:]
    sums = matrix @ chosen.reshape(len(pixels), int(np.prod(other_shape)))
    if not keeps_axis:
        return sums.reshape(other_shape)
    return np.moveaxis(sums.reshape(len(sums), *other_shape), 0, axis)


def is_scipys_matmul(caller: FrameType | None) -> bool:
    """True if the caller of an array's ``__array__`` is SciPy, on its way to compute ``matrix @ array``.

    SciPy converts any array with `np.asanyarray`, which would load the video. It leaves the product to the
    array only if that gives an object with no axes (test_a_sparse_matrix_on_the_left_loads_nothing).
    """
    while caller and caller.f_globals.get("__name__", "").startswith("scipy.sparse."):
        if caller.f_code.co_name == "__matmul__":
            return True
        caller = caller.f_back
    return False
