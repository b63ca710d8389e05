"""These tests compare `token_logprobs` with torch, using a different gradient for each token."""

import pytest
import torch
import torch.nn.functional as F

from strategies.kernels import logprobs
from strategies.kernels.logprobs import Head, summed_logprobs, token_logprobs
from strategies.kernels.options import LogitTransform
from strategies.layout import split_range
from tests.support.ranks import on_ranks
from tests.support.runs import layout

TOKENS, VOCABULARY = 23, 101
TRANSFORMS = [LogitTransform(), LogitTransform(0.5), LogitTransform(0.5, 2.0)]


def _inputs(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(shape, generator=generator).to(device)
        for shape in [(TOKENS, 8), (VOCABULARY, 8), (TOKENS,)]
    )
    labels = torch.randint(VOCABULARY, (TOKENS,), generator=generator).to(device)
    return hidden.requires_grad_(), weight.requires_grad_(), labels, upstream


def _expected(transform):
    hidden, weight, labels, upstream = _inputs()
    logits = hidden @ weight.T * transform.scale
    if transform.softcap:
        logits = transform.softcap * torch.tanh(logits / transform.softcap)
    found = -F.cross_entropy(logits, labels, reduction="none")
    return found.detach(), *torch.autograd.grad(found, (hidden, weight), upstream)


def _over_tp(grid):
    logprobs.LOGITS_PER_CHUNK = 200
    group, results = grid["tp"], []
    local_ids = split_range(VOCABULARY, group.size, group.index)
    hidden, weight, labels, upstream = _inputs(grid.device)
    for transform in TRANSFORMS:
        head = Head(
            weight[local_ids.start : local_ids.stop], VOCABULARY, local_ids.start, group, transform
        )
        found = token_logprobs(hidden, head, labels)
        gradients = torch.autograd.grad(found, (hidden, weight), upstream)
        results.append([t.tolist() for t in (found, *map(group.all_reduce, gradients))])
    return results


def test_ranks_that_share_the_vocabulary_give_the_values_and_a_true_backward():
    for results in on_ranks(layout(tp=2), _over_tp):
        for transform, found in zip(TRANSFORMS, results, strict=True):
            torch.testing.assert_close(tuple(map(torch.tensor, found)), _expected(transform))


@pytest.mark.parametrize("transform", TRANSFORMS, ids=str)
def test_the_passes_that_are_compiled_compute_the_same(monkeypatch, transform):
    used = []
    monkeypatch.setattr(logprobs, "_compiled", lambda function: used.append(function) or function)
    hidden, weight, labels, upstream = _inputs()
    head = Head(weight, VOCABULARY, transform=transform, compiled=True)
    found = token_logprobs(hidden, head, labels)
    gradients = torch.autograd.grad(found, (hidden, weight), upstream)
    torch.testing.assert_close((found.detach(), *gradients), _expected(transform))
    assert logprobs._overwrite_with_gradient in used


def test_the_sum_follows_the_gradient_that_arrives_and_not_the_expected_one():
    hidden, weight, labels, _ = _inputs()
    total = summed_logprobs(hidden, Head(weight, VOCABULARY), labels, expected_grad=-0.25)
    expected = -F.cross_entropy(hidden @ weight.T, labels, reduction="sum")
    torch.testing.assert_close(total, expected)
    gradients = (
        torch.autograd.grad(y.cos(), (hidden, weight)) for y in (total / 64, expected / 64)
    )
    torch.testing.assert_close(*gradients)
