"""The chain in plain torch, for any number of tags. Input is padded and time-first."""

import torch
from torch import Tensor
from torch.nn.functional import threshold

# Stands in for -inf, on which logsumexp has a NaN gradient.
_FORBIDDEN = -1e30


def log_partition(
    emissions: Tensor, lengths: Tensor, start: Tensor, transitions: Tensor, end: Tensor
) -> Tensor:
    steps = emissions.clamp(min=_FORBIDDEN).unbind()
    alphas, peaks = [start + steps[0]], []
    if len(steps) == 1:
        return torch.logsumexp(alphas[0] + end, 1)
    transitions = transitions.clamp(min=_FORBIDDEN)
    # alpha[t, j] = logsumexp over i of (alpha[t - 1, i] + transitions[i, j]) + emissions[t, j]
    for position, step in enumerate(steps[1:], 1):
        alpha = alphas[-1]
        if position % 16 == 0:  # Long sequences would otherwise outgrow the digits of float32.
            peaks.append(alpha.detach().amax(1, keepdim=True).clamp(min=_FORBIDDEN))
            alpha = alpha - peaks[-1]
        alphas.append(torch.logsumexp(alpha.unsqueeze(2) + transitions, 1) + step)
    last, sequences = lengths - 1, torch.arange(len(lengths), device=lengths.device)
    totals = torch.logsumexp(torch.stack(alphas)[last, sequences] + end, 1)
    if peaks:
        totals = (
            totals + torch.stack([torch.zeros_like(peaks[0]), *peaks]).cumsum(0)[last // 16, sequences, 0]
        )
    return threshold(totals, _FORBIDDEN / 2, -torch.inf)


def path_scores(
    emissions: Tensor,
    tags: Tensor,
    mask: Tensor | None,
    lengths: Tensor,
    start: Tensor,
    transitions: Tensor,
    end: Tensor,
) -> Tensor:
    """Padding must hold zeros, in both `emissions` and `tags`."""
    last_tags = tags[-1] if mask is None else tags.gather(0, (lengths - 1).unsqueeze(0))[0]
    scores = emissions.gather(2, tags.unsqueeze(2)).sum((0, 2), dtype=torch.result_type(emissions, start))
    scores = scores + start.index_select(0, tags[0]) + end.index_select(0, last_tags)
    if len(tags) == 1:
        return scores
    moves = transitions[tags[:-1], tags[1:]]
    return scores + (moves if mask is None else torch.where(mask[1:], moves, 0)).sum(0)
