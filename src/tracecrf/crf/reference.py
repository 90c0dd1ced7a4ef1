"""The chain in plain torch, for any number of tags.

It works time-first, on input padded with zeros. `last` holds each sequence's last timestep as
[1, sequences]; it and `mask` are None when nothing is padded.
"""

import torch
from torch import Tensor
from torch.nn.functional import threshold

from tracecrf.crf.batch import Packed
from tracecrf.crf.tensors import result_type

# Stands in for a transition of -inf: logsumexp has a NaN gradient for a tag that nothing reaches.
_FORBIDDEN = -1e30
# Alpha is shifted back to 0 this often. Long sequences would otherwise outgrow the digits of float32.
_SHIFT_EVERY = 16


def totals(batch: Packed, tags: Tensor | None, emissions: Tensor, *parameters: Tensor) -> Tensor:
    """The log likelihood of each sequence's `tags`, or with none, its log Z."""
    emissions, mask = batch.time_first(emissions)
    last = None if mask is None else mask.sum(0, keepdim=True) - 1
    result = _log_partition(emissions, last, *parameters)
    if tags is not None:
        result = _path_scores(emissions, batch.time_first(tags)[0], mask, last, *parameters) - result
    return result.to(result_type(emissions, *parameters))


def marginals(batch: Packed, *scores: Tensor) -> Tensor:
    """The gradient of log Z with respect to the emissions, which are the first of the scores."""
    tracked = torch.is_grad_enabled() and any(score.requires_grad for score in scores)
    with torch.inference_mode(False), torch.enable_grad():
        copies = [(score if tracked else score.detach()).to(torch.float64, copy=True) for score in scores]
        log_z = totals(batch, None, copies[0].requires_grad_(), *copies[1:])
        (result,) = torch.autograd.grad(log_z.sum(), copies[0], create_graph=tracked)
    return result.to(result_type(*scores))


def _at_last(values: Tensor, last: Tensor) -> Tensor:
    return values.gather(0, last.unsqueeze(2).expand(-1, -1, values.size(2))).squeeze(0)


def _log_partition(
    emissions: Tensor, last: Tensor | None, start: Tensor, transitions: Tensor, end: Tensor
) -> Tensor:
    if len(emissions) == 1:
        return torch.logsumexp(start + emissions + end, (0, 2))
    transitions = transitions.to(torch.promote_types(transitions.dtype, torch.float32)).clamp(min=_FORBIDDEN)
    first, *steps = emissions.unbind()
    alphas, shifts = [start + first], []
    # alpha[t, j] = logsumexp over i of (alpha[t - 1, i] + transitions[i, j]) + emissions[t, j]
    for position, step in enumerate(steps, 1):
        alpha = alphas[-1]
        if position % _SHIFT_EVERY == 0:
            shifts.append(alpha.detach().amax(1, keepdim=True).clamp(min=_FORBIDDEN))
            alpha = alpha - shifts[-1]
        alphas.append(torch.logsumexp(alpha.unsqueeze(2) + transitions, 1) + step)
    log_z = torch.logsumexp((alphas[-1] if last is None else _at_last(torch.stack(alphas), last)) + end, 1)
    if shifts:
        shifted = torch.stack([torch.zeros_like(shifts[0]), *shifts]).cumsum(0)
        log_z = log_z + (shifted[-1] if last is None else _at_last(shifted, last // _SHIFT_EVERY))[:, 0]
    return threshold(log_z, _FORBIDDEN / 2, -torch.inf)


def _path_scores(
    emissions: Tensor,
    tags: Tensor,
    mask: Tensor | None,
    last: Tensor | None,
    start: Tensor,
    transitions: Tensor,
    end: Tensor,
) -> Tensor:
    last_tags = tags[-1] if last is None else tags.gather(0, last)[0]
    scores = emissions.gather(2, tags.unsqueeze(2)).sum((0, 2), dtype=torch.result_type(emissions, start))
    scores = scores + start.index_select(0, tags[0]) + end.index_select(0, last_tags)
    if len(tags) == 1:
        return scores
    moves = transitions[tags[:-1], tags[1:]]
    return scores + (moves if mask is None else torch.where(mask[1:], moves, 0)).sum(0)
