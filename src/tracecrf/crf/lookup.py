"""Log Z over two tags, for emissions that are rows of a table."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracecrf.crf import reference
from tracecrf.crf.autograd import ForwardBackward, Totals, uncompiled
from tracecrf.crf.backends import cuda_passes, on_triton
from tracecrf.crf.batch import Packed, check_offsets
from tracecrf.crf.cpu import passes as cpu
from tracecrf.crf.cpu.grammar import Grammar, compress

if TYPE_CHECKING:
    from tracecrf.crf.triton.passes import Lookup


class Chains:
    """Sequence `i` reads the table at `rows[offsets[i]:offsets[i + 1]]`.

    Build it once and reuse it: it keeps what each device prepares on first use. Do not change `rows` later.
    """

    def __init__(self, rows: NDArray[np.int32], offsets: NDArray[np.int64]) -> None:
        if rows.ndim != 1 or rows.dtype.kind not in "iu":
            raise ValueError(
                f"rows must be integers in one dimension, got {rows.dtype} of shape {rows.shape}"
            )
        check_offsets(offsets, len(rows))
        lowest, highest = int(rows.min(initial=0)), int(rows.max(initial=0))
        if lowest < 0 or highest >= 2**31:
            raise ValueError(f"rows must lie in [0, 2**31), got {lowest if lowest < 0 else highest}")
        self.rows = np.require(rows, np.int32, ["C", "W"])
        self.offsets = np.array(offsets, np.int64)
        self.table_rows = highest + 1 if len(rows) else 0
        self._lookups: dict[torch.device, Lookup] = {}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def grammar(self) -> Grammar:
        return compress(self.rows, self.offsets)

    def passes(self, table: Tensor) -> ForwardBackward:
        """The kernels for the table's device, without autograd or checks of shape. Totals are float64."""
        if not on_triton(table):
            return cpu.GrammarPass(self.grammar)
        cuda = cuda_passes()
        if table.device not in self._lookups:
            self._lookups[table.device] = cuda.Lookup(self.rows, self.offsets, table.device)
        return cuda.LookupPass(self._lookups[table.device])

    def _plain_log_partition(self, table: Tensor, *parameters: Tensor) -> Tensor:
        emissions = table[torch.from_numpy(self.rows).to(table.device)]
        return reference.totals(
            Packed(torch.from_numpy(self.offsets), len(self.rows)), None, emissions, *parameters
        )


@uncompiled
def log_partition(table: Tensor, chains: Chains, start: Tensor, transitions: Tensor, end: Tensor) -> Tensor:
    """One log Z per sequence, differentiable in all four tensors. `transitions[i, j]` scores `i` then `j`."""
    if table.dim() != 2 or table.size(1) != 2 or len(table) < chains.table_rows:
        raise ValueError(
            f"expected a table of shape ({chains.table_rows} or more, 2), got {tuple(table.shape)}"
        )
    shapes = [tuple(parameter.shape) for parameter in (start, transitions, end)]
    if shapes != [(2,), (2, 2), (2,)]:
        raise ValueError(f"expected start, transitions and end of shapes (2,), (2, 2) and (2,), got {shapes}")
    return Totals.apply(
        chains.passes(table), chains._plain_log_partition, False, table, start, transitions, end
    )
