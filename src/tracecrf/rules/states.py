"""A record of fixed size for each live process."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class States:
    """Indexed by a list of process numbers, it gives a copy of their records. A new process has zeros."""

    def __init__(self, dtype: np.dtype) -> None:
        self._records = np.zeros(0, dtype)
        self._rows: dict[int, int] = {}
        self._free: list[int] = []

    def __getitem__(self, ids: Sequence[int]) -> NDArray:
        rows = self._rows_of(ids)
        return self._records.take(rows)

    def __setitem__(self, ids: Sequence[int], records: NDArray) -> None:
        rows = self._rows_of(ids)
        self._records.put(rows, records)

    def forget(self, ids: Sequence[int]) -> None:
        rows = [self._rows.pop(one) for one in ids if one in self._rows]
        self._records.put(rows, np.zeros(1, self._records.dtype))
        self._free += rows

    def _rows_of(self, ids: Sequence[int]) -> list[int]:
        new = [one for one in ids if one not in self._rows]
        if (lacking := len(new) - len(self._free)) > 0:
            size = len(self._records)
            self._records = np.append(self._records, np.zeros(max(lacking, size // 2), self._records.dtype))
            self._free += range(size, len(self._records))
        self._rows.update((one, self._free.pop()) for one in new)
        return [self._rows[one] for one in ids]
