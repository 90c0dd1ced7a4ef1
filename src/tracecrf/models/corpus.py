"""Training data as the models see it: each distinct trace once, as windows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tracecrf.features import ngram_kernels
from tracecrf.features.frames import Frames, ranks_within
from tracecrf.features.history import tokenise
from tracecrf.features.ngrams import NgramIndex, Windows
from tracecrf.features.objects import ObjectVocabulary
from tracecrf.features.statistics import NgramStatistics
from tracecrf.features.vocabulary import Vocabulary
from tracecrf.traces import Traces, number_sequences, offsets_of, sorted_unique, take_ranges

_FEW_GROUPS = 5
_FEW_RECORDINGS = 20
"""With fewer, to hold out a fifth may be to hold out a whole service."""
_LEAST_PIECES = 4
_UNSHARED = 0.2
_PIECES = 40
_SHORTEST_PIECE = 256


@dataclass(frozen=True, eq=False)
class Sequences:
    """Distinct traces and their index."""

    index: NgramIndex
    offsets: NDArray[np.int64]
    counts: csr_array
    """Sequences by nodes: how often each is the whole window at a call."""
    nodes: Callable[[], NDArray[np.int32]]
    """The node at each call. Only made when asked for, since count models never need it."""
    traces: Callable[[], Traces]
    """Their calls, likewise."""
    _frames: dict[tuple[Vocabulary, ObjectVocabulary | None], Frames] = field(default_factory=dict)

    @classmethod
    def of(cls, traces: Traces, n: int, incidental: tuple[str, ...] = ()) -> "Sequences":
        index, nodes = NgramIndex.build(traces, n, incidental)
        return cls.counted(index, nodes, traces)

    @classmethod
    def counted(cls, index: NgramIndex, nodes: NDArray[np.int32], traces: Traces) -> "Sequences":
        offsets = traces.offsets
        counts = csr_array(ngram_kernels.count_windows(nodes, offsets, index.size), (len(traces), index.size))
        counts.sort_indices()
        return cls(index, offsets, counts, lambda: nodes, lambda: traces)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __reduce__(self) -> tuple[Callable, tuple]:
        """For the processes of DDP, since pickle takes no closures."""
        return Sequences.counted, (self.index, self.nodes(), self.traces())

    def frames(self, vocabulary: Vocabulary, objects: ObjectVocabulary | None = None) -> Frames:
        """Each as one frame, in the tokens of a model's vocabularies."""
        if (vocabulary, objects) not in self._frames:
            tokens, offsets, _ = tokenise(self.traces(), vocabulary, objects)
            self._frames[vocabulary, objects] = Frames.of(tokens, offsets, vocabulary, objects)
        return self._frames[vocabulary, objects]

    def windows(self, chosen: NDArray[np.int64], row_of_node: NDArray[np.int32] | None = None) -> Windows:
        rows = take_ranges(self.nodes(), self.offsets[chosen], self.offsets[chosen + 1])
        if row_of_node is not None:
            ngram_kernels.translate(rows, row_of_node)
        return Windows(rows, offsets_of(np.diff(self.offsets)[chosen]), np.zeros(len(chosen), np.int32))

    def take(self, chosen: NDArray[np.int64]) -> "Sequences":
        """The same as building from the chosen traces alone."""
        counts = self.counts[chosen]
        used = np.zeros(self.index.size, bool)
        used[counts.indices] = True
        index, row_of_node = self.index.restrict(used)
        columns = row_of_node[counts.indices]
        return Sequences(
            index,
            offsets_of(np.diff(self.offsets)[chosen]),
            csr_array((counts.data, columns, counts.indptr), shape=(len(chosen), index.size)),
            cache(lambda: self.windows(chosen, row_of_node).rows),
            cache(lambda: self.traces().take(chosen)),
        )


@dataclass(frozen=True, eq=False)
class Corpus:
    """Labelled traces. The arrays have one entry per trace; copies of a trace share a sequence."""

    sequences: Sequences
    sequence_ids: NDArray[np.int64]
    labels: NDArray[np.int8]
    groups: NDArray[np.int64]
    """Traces of one group are not independent of each other."""
    captures: NDArray[np.int64]
    """A label is true of its capture: at least one trace of an intrusive capture is intrusive."""
    recorded: bool = False
    """Whether the traces are the processes of recordings, where a run may hold something quite its own."""
    is_cut: bool = field(default=False, kw_only=True)
    """Whether its normal traces are pieces of the real ones."""
    kinds: NDArray[np.object_] | None = None
    """Each trace's kind of attack, or ""; None if the data names no kinds."""
    tags: NDArray[np.object_] | None = None
    """For each trace, an array of whether each call is intrusive; None where the data does not say so.

    Only intrusions have one. The whole field is None if the data labels no calls.
    """

    @classmethod
    def of(
        cls,
        traces: Traces,
        n: int,
        incidental: tuple[str, ...],
        labels: NDArray[np.int8],
        groups: NDArray[np.int64],
        captures: NDArray[np.int64],
        recorded: bool = False,
    ) -> "Corpus":
        sequence_ids = number_contents(traces)
        distinct = traces.take(np.unique(sequence_ids, return_index=True)[1])
        sequences = Sequences.of(replace(distinct, kinds=None, tags=None), n, incidental)
        kinds, tags = None if traces.kinds is None else np.array(traces.kinds, object), None
        if traces.tags is not None:
            tags = np.full(len(traces), None)
            for trace in np.flatnonzero(labels == 1):
                own = traces.tags[traces.offsets[trace] : traces.offsets[trace + 1]]
                tags[trace] = own == 1 if (own >= 0).all() else None
        return cls(sequences, sequence_ids, labels, groups, captures, recorded, kinds, tags)

    def _rows(self, chosen: NDArray) -> "Corpus":
        """These traces, with the same sequences."""
        names = ("sequence_ids", "labels", "groups", "captures", "kinds", "tags")
        columns = {name: getattr(self, name) for name in names}
        return replace(self, **{name: each[chosen] for name, each in columns.items() if each is not None})

    @property
    def index(self) -> NgramIndex:
        return self.sequences.index

    def take(self, chosen: NDArray[np.int64]) -> "Corpus":
        """A corpus that holds no trace of the rest."""
        sequence_ids, originals = _renumber(self.sequence_ids[chosen])
        sequences = self.sequences.take(originals)
        groups, captures = (_renumber(values[chosen])[0] for values in (self.groups, self.captures))
        return replace(
            self._rows(chosen),
            sequences=sequences,
            sequence_ids=sequence_ids,
            groups=groups,
            captures=captures,
        )

    @property
    def traces(self) -> Traces:
        """Each distinct trace once. Trace `i` of the corpus has the calls `traces[sequence_ids[i]]`."""
        return self.sequences.traces()

    def copies(self, label: int) -> NDArray[np.int64]:
        """How many traces with this label each sequence stands for."""
        return np.bincount(self.sequence_ids[self.labels == label], minlength=len(self.sequences))

    def distinct(self, members: NDArray[np.bool_]) -> tuple[NDArray[np.int64], ...]:
        """The sequences of these traces, a group that each is in, and its number of copies."""
        sequences, first, copies = np.unique(
            self.sequence_ids[members], return_index=True, return_counts=True
        )
        return sequences, self.groups[members][first], copies

    def group_frequencies(self, members: NDArray[np.bool_]) -> NDArray[np.int32]:
        """In how many groups each n-gram occurs, among these traces."""
        pairs = sorted_unique(self.groups[members] * len(self.sequences) + self.sequence_ids[members])
        groups, sequences = np.divmod(pairs, len(self.sequences))
        counts = self.sequences.counts
        columns, starts = counts.indices.astype(np.int32), counts.indptr.astype(np.int64)
        return ngram_kernels.count_groups(columns, starts, sequences, groups, self.index.suffixes)

    @cached_property
    def statistics(self) -> NgramStatistics:
        return NgramStatistics(
            self.index, *(self.group_frequencies(self.labels == label) for label in (0, 1))
        )

    @cached_property
    def objects(self) -> ObjectVocabulary | None:
        """If its calls name any."""
        if self.traces.objects is None or not self.traces.objects.any():
            return None
        groups = np.tile([self.groups.max(), 0], (len(self.sequences), 1))
        np.minimum.at(groups[:, 0], self.sequence_ids, self.groups)
        np.maximum.at(groups[:, 1], self.sequence_ids, self.groups)
        tokens, _, kept = tokenise(self.traces, vocabulary := self.index.vocabulary)
        return ObjectVocabulary.learn(self.traces, tokens, kept, vocabulary.padding + 1, groups)

    @cached_property
    def foreign_tokens(self) -> NDArray[np.int8]:
        """The sequences' tokens, in intrusions: 1 if labelled intrusive, 0 if not, -1 if unlabelled."""
        marks, offsets = np.full(len(self.traces.calls), -1, np.int8), self.traces.offsets
        for sequence, tags in zip(self.sequence_ids, () if self.tags is None else self.tags, strict=False):
            if tags is not None:
                marks[offsets[sequence] : offsets[sequence + 1]] = tags
        return marks[tokenise(self.traces, self.index.vocabulary)[2]]

    @property
    def suspects(self) -> "Corpus":
        """Without the innocent processes of intrusive captures, for models that need a label per trace.

        A process stays if it has at least half as many windows unknown to normal traces as the process of
        its capture that has most.
        """
        intrusive = self.labels == 1
        if len(sorted_unique(self.captures[intrusive])) == intrusive.sum():
            return self
        unknown = self.group_frequencies(~intrusive) == 0
        novelty = (self.sequences.counts.sign() @ unknown.astype(np.int32))[self.sequence_ids]
        highest = np.zeros(self.captures.max() + 1, novelty.dtype)
        np.maximum.at(highest, self.captures, novelty)
        kept = ~intrusive | (2 * novelty >= highest[self.captures])
        return self._rows(kept)

    def comparable(self) -> NDArray[np.bool_]:
        """The normal traces that can tell how new ones will differ from those in training.

        A process that is like nothing in any other group, such as a helper that was started once, cannot:
        held out, it would set the threshold at the score of an intrusion. If many are, and most, all count.
        """
        normal, counts = self.labels == 0, self.sequences.counts
        if not self.recorded:
            return normal
        unshared = (counts @ (self.group_frequencies(normal) == 1).astype(np.int64))[self.sequence_ids]
        lengths = np.diff(self.sequences.offsets)[self.sequence_ids]
        alike = normal & (unshared <= np.maximum(_UNSHARED * lengths, 2 * self.index.n))
        is_rule = (
            2 * lengths[alike].sum() < lengths[normal].sum() and (normal > alike).sum() >= _FEW_RECORDINGS
        )
        return normal if is_rule else alike

    def with_enough_normal_groups(self) -> "Corpus":
        """Makes some normal data available to hold out, even from one recording of one long process.

        With few normal groups, or recordings that name their programs, each normal trace is cut into pieces,
        and each piece is a group. No window is lost at a cut.
        """
        normal = self.labels == 0
        enough: float = _FEW_GROUPS
        if self.recorded and normal.all():
            enough = _FEW_RECORDINGS if self.traces.process_table is None else np.inf
        if self.is_cut or len(sorted_unique(self.groups[normal])) >= enough:
            return self
        offsets = self.sequences.offsets
        lengths = np.diff(offsets)
        cuttable = self.copies(1) == 0
        piece = max(_SHORTEST_PIECE, lengths[cuttable].sum() // _PIECES)
        pieces = np.where(
            cuttable, np.maximum(lengths // piece, (lengths // _SHORTEST_PIECE).clip(1, _LEAST_PIECES)), 1
        )
        owner = np.repeat(np.arange(len(lengths)), pieces)
        starts = offsets[owner] + lengths[owner] * ranks_within(pieces) // pieces[owner]
        whole, table = self.traces, self.traces.process_table
        cut = replace(
            whole,
            offsets=np.append(starts, offsets[-1]),
            source_ids=whole.source_ids[owner],
            processes=[whole.processes[trace] for trace in owner.tolist()],
            labels=None,
            process_table=table and [table[trace] for trace in owner.tolist()],
        )
        sequences = Sequences.counted(self.index, self.sequences.nodes(), cut)

        per_trace = pieces[self.sequence_ids]
        trace = np.repeat(np.arange(len(normal)), per_trace)
        sequence_ids = offsets_of(pieces)[self.sequence_ids[trace]] + ranks_within(per_trace)
        return replace(
            self._rows(trace),
            is_cut=True,
            sequences=sequences,
            sequence_ids=sequence_ids,
            groups=np.where(normal[trace], self.groups.max() + 1 + sequence_ids, self.groups[trace]),
        )


def number_contents(traces: Traces) -> NDArray[np.int64]:
    """A number that traces share if they have the same calls, errors, objects, program and workload."""
    columns = [
        number_sequences(each, traces.offsets) for each in (traces.errors, traces.objects) if each is not None
    ]
    if traces.process_table is not None:
        programs = [f"{each.program}\0{each.workload}" for each in traces.process_table]
        columns.append(np.unique(np.array(programs, object), return_inverse=True)[1])
    numbers = traces.sequence_ids
    for column in columns:
        numbers = _renumber(numbers * len(traces) + column)[0]
    return numbers


def _renumber(values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Numbers values in order of first appearance. Also gives the value behind each number."""
    distinct, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return np.argsort(order)[inverse], distinct[order]
