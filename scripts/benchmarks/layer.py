"""The CRF layer beside pytorch-crf and torch-struct: likelihood with its gradients, and Viterbi."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch_struct
import torchcrf
from torch import Tensor

import tracecrf
from benchmarks.harness import Row, best_time, data_folder, require
from tracecrf.crf import lookup
from tracecrf.traces import offsets_of


@dataclass
class Problem:
    """One batch, both padded (batch first) and packed."""

    emissions: Tensor
    tags: Tensor
    mask: Tensor

    @classmethod
    def draw(cls, lengths: Sequence[int], num_tags: int, device: str) -> "Problem":
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        emissions, tags = torch.randn(*mask.shape, num_tags), torch.randint(num_tags, mask.shape)
        return cls(emissions.to(device), tags.to(device), mask.to(device))

    def exact(self) -> "Problem":
        return Problem(self.emissions.cpu().double(), self.tags.cpu(), self.mask.cpu())

    def packed(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = torch.from_numpy(offsets_of(self.mask.sum(1).cpu())).to(self.mask.device)
        return self.emissions[self.mask], self.tags[self.mask], offsets


Step = Callable[[], tuple[Tensor, ...]]


def with_gradients(layer: torchcrf.CRF, emissions: Tensor, value_of: Callable[[Tensor], Tensor]) -> Step:
    inputs = [emissions.detach().requires_grad_(), *layer.parameters()]

    def step() -> tuple[Tensor, ...]:
        value = value_of(inputs[0])
        return value.detach(), *torch.autograd.grad(value, inputs, materialize_grads=True)

    return step


def padded_step(layer: torchcrf.CRF, problem: Problem) -> Step:
    return with_gradients(layer, problem.emissions, lambda scores: layer(scores, problem.tags, problem.mask))


def packed_step(layer: tracecrf.CRF, problem: Problem) -> Step:
    emissions, tags, offsets = problem.packed()
    return with_gradients(layer, emissions, lambda scores: layer(scores, tags, offsets=offsets))


def log_partition_step(layer: tracecrf.CRF, problem: Problem) -> Step:
    emissions, _, offsets = problem.packed()
    return with_gradients(layer, emissions, lambda scores: layer.log_partition(scores, offsets=offsets).sum())


def struct_step(layer: torchcrf.CRF, problem: Problem) -> Step:
    """Log Z alone, since torch-struct scores a path apart from its chain."""
    lengths = problem.mask.sum(1)
    positions = torch.arange(problem.mask.size(1), device=lengths.device)
    first, last = (positions == 0)[:, None], (positions == lengths[:, None] - 1)[..., None]

    def log_partition(emissions: Tensor) -> Tensor:
        scores = emissions + last * layer.end_transitions
        # torch-struct indexes an edge as [sequence, position, next tag, previous tag].
        opening = (scores[:, :1] + layer.start_transitions)[:, :, None] * first[:-1, None]
        edges = scores[:, 1:, :, None] + layer.transitions.T + opening
        return torch_struct.LinearChain().sum(edges, lengths).sum()

    return with_gradients(layer, problem.emissions, log_partition)


def require_agreement(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], mask: Tensor | None, work: str
) -> None:
    for mine, other in zip(ours, theirs, strict=True):
        expected = other[mask] if other.dim() > mine.dim() else other
        require(torch.allclose(mine.to(expected), expected, 1e-4, 1e-4), f"{work}: the answers differ")


def seconds(work: Callable[[], object], device: str) -> float:
    def finished() -> None:
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    return best_time(finished, budget=0.3)


def compare(name: str, lengths: Sequence[int], num_tags: int, device: str) -> Iterator[Row]:
    ours = tracecrf.CRF(num_tags, batch_first=True).to(device)
    peer = torchcrf.CRF(num_tags, batch_first=True).to(device)
    peer.load_state_dict(ours.state_dict())
    problem = Problem.draw(lengths, num_tags, device)
    # Everything is timed in float32, but the peers' answers are only good enough to check ours in float64.
    exact_peer, exact_problem = copy.deepcopy(peer).cpu().double(), problem.exact()

    contests = [
        ("pytorch-crf", padded_step, {"likelihood, padded": padded_step, "likelihood, packed": packed_step})
    ]
    if num_tags == 2 and min(lengths) > 1:
        contests.append(("torch-struct", struct_step, {"log Z, packed": log_partition_step}))
    for peer_name, peer_step, entries in contests:
        expected = peer_step(exact_peer, exact_problem)()
        peer_seconds = seconds(peer_step(peer, problem), device)
        for entry, our_step in entries.items():
            work, step = f"Forward and backward, {name}, {entry}", our_step(ours, problem)
            require_agreement(step(), expected, exact_problem.mask, work)
            yield Row(work, seconds(step, device), peer_name, peer_seconds)

    paths = exact_peer.decode(exact_problem.emissions, exact_problem.mask)
    emissions, _, offsets = problem.packed()
    require(ours.decode(problem.emissions, problem.mask) == paths, f"Viterbi, {name}: the paths differ")
    flat = ours.decode(emissions, offsets=offsets).tolist()
    require(flat == [tag for path in paths for tag in path], f"Viterbi, {name}: the packed paths differ")
    peer_seconds = seconds(lambda: peer.decode(problem.emissions, problem.mask), device)
    for layout, decode in [
        ("padded", lambda: ours.decode(problem.emissions, problem.mask)),
        ("packed", lambda: ours.decode(emissions, offsets=offsets)),
    ]:
        yield Row(f"Viterbi, {name}, {layout}", seconds(decode, device), "pytorch-crf", peer_seconds)


def whole_data_set(name: str, traces: tracecrf.Traces, device: str) -> Iterator[Row]:
    """Every position at once, with one row of emissions per call: gathered first, then looked up."""
    layer = tracecrf.CRF(2).to(device)
    parameters = (layer.start_transitions, layer.transitions, layer.end_transitions)
    table, rows = torch.randn(len(traces.vocabulary), 2).to(device), traces.calls.astype(np.int32)
    indices, offsets = torch.from_numpy(rows).to(device), torch.from_numpy(traces.offsets).to(device)
    chains = lookup.Chains(rows, traces.offsets)
    steps = {
        "packed": with_gradients(
            layer, table[indices], lambda scores: layer.log_partition(scores, offsets=offsets).sum()
        ),
        "looked up": with_gradients(
            layer, table, lambda scores: lookup.log_partition(scores, chains, *parameters).sum()
        ),
    }
    total, gradient, *others = steps["packed"]()
    by_row = torch.zeros_like(table, dtype=torch.float64).index_add(0, indices, gradient.double())
    require_agreement(steps["looked up"](), (total, by_row, *others), None, name)
    for layout, step in steps.items():
        work = f"Forward and backward, all of {name}, log Z, {layout}"
        yield Row(work, seconds(step, device), note=f"{len(rows):,} positions")
    if device == "cpu":
        building = best_time(lambda: lookup.Chains(rows, traces.offsets).grammar)
        note = f"{len(chains.grammar.symbols):,} symbols and {len(chains.grammar.rules):,} rules"
        yield Row(f"Finding the repeats in {name}", building, note=note)


def run(device: str) -> Iterator[Row]:
    data = data_folder()
    torch.manual_seed(0)
    adfa = np.random.default_rng(0).choice(tracecrf.read_traces(data / "adfa_ld").lengths, 64, replace=False)
    yield from compare("64 ADFA-LD traces", adfa.tolist(), 2, device)
    yield from compare("256 x 1,024", [1024] * 256, 2, device)
    yield from compare("256 x 1,024, 7 tags", [1024] * 256, 7, device)
    yield from compare("1 x 20,000", [20_000], 2, device)
    yield from compare("1 x 1", [1], 2, device)
    for num_tags in (3, 9, 32, 64):
        yield from compare(f"32 x 50, {num_tags} tags", list(range(19, 51)), num_tags, device)
        yield from compare(f"16 x 1,000, {num_tags} tags", [1000] * 16, num_tags, device)
    yield from whole_data_set("unm_stide", tracecrf.read_traces(data / "unm_stide"), device)
