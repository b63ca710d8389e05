"""These tests compare the attention kernels with a loop, and check the calls to CUDA kernels."""

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.utils._python_dispatch import TorchDispatchMode

from strategies.batch import DocumentBounds, bucket
from strategies.kernels import attention
from strategies.kernels.attention import Scores

ROWS = ((5, 1, 18), (24,))
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ROWS])
SETTINGS = [{}, {"window": 4}, {"softcap": 0.5}, {"window": 4, "softcap": 0.5, "sinks": True}]


def _inputs(sinks=False, **_):
    torch.manual_seed(0)
    shapes = [(2, heads, 24, 16) for heads in (4, 2, 2)] + [(4,)] * sinks
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def _one_token_at_a_time(query, key, value, sinks=None, *, window=None, softcap=None):
    key, value, outputs = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), []
    for row, token in torch.ones_like(POSITIONS).nonzero().tolist():
        seen = slice(token + 1 - min(POSITIONS[row, token] + 1, window or 99), token + 1)
        logits = torch.einsum("hw,hkw->hk", query[row, :, token], key[row, :, seen]) * 0.3
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        if sinks is None:
            weights = logits.softmax(1)
        else:
            weights = torch.cat([logits, sinks[:, None]], 1).softmax(1)[:, :-1]
        outputs.append(torch.einsum("hk,hkw->hw", weights, value[row, :, seen]))
    return torch.stack(outputs).unflatten(0, POSITIONS.shape)


def _expected(inputs, settings):
    window, softcap = settings.get("window"), settings.get("softcap")
    scores = Scores(0.3, window, softcap, *inputs[3:])
    return scores, _one_token_at_a_time(*inputs, window=window, softcap=softcap)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("kernel", ["varlen", "reference"])
def test_outputs_and_gradients(kernel, settings):
    inputs = _inputs(**settings)
    scores, expected = _expected(inputs, settings)
    if kernel == "varlen":
        documents = DocumentBounds.of(POSITIONS, 24, packed=True)
        found = attention.varlen_attention(*inputs[:3], documents, scores)
    else:
        mask = attention.dense_mask(POSITIONS, scores.window)
        found = attention.reference_attention(*inputs[:3], mask, scores)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (found, expected))
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("settings", SETTINGS[2:], ids=str)
def test_the_call_of_flex_attention(monkeypatch, settings):
    """The test turns off torch's device check, as unfused flex attention does run on a CPU."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    inputs = _inputs(**settings)
    scores, expected = _expected(inputs, settings)
    found = attention.flex_document_attention(*inputs[:3], POSITIONS, scores)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (found, expected))
    )


def test_flex_attention_that_does_not_compile_falls_back_to_a_dense_mask(monkeypatch):
    """On a CPU, torch cannot compile flex attention with a backward pass."""
    monkeypatch.setattr(attention, "FAILURES", failures := {})
    inputs = _inputs(**SETTINGS[3])
    scores, expected = _expected(inputs, SETTINGS[3])
    found = attention._compiled_flex(*inputs[:3], POSITIONS, scores)
    torch.testing.assert_close(found, expected)
    assert failures["flex attention"].startswith("it raised")


def test_the_call_of_varlen_attn_passes_the_longest_document_and_no_repeated_heads():
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            if "varlen_attn" in operation.__name__:
                names = [argument.name for argument in operation._schema.arguments]
                calls.append(dict(zip(names, args, strict=False)) | (kwargs or {}))
            return operation(*args, **kwargs or {})

    meta = torch.device("meta")
    inputs = [tensor.detach().to(meta, torch.bfloat16).requires_grad_() for tensor in _inputs()]
    documents = DocumentBounds.of(POSITIONS % 12, 24, packed=True).to(meta)
    with Calls():
        output = attention.varlen_attention(*inputs, documents, Scores(0.3, window=4))
        gradients = torch.autograd.grad(output.sum(), inputs)
    forward, _backward = calls
    assert output.shape == (2, 24, 4, 16)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]
    assert (forward["key"].shape, forward["max_q"], forward["scale"]) == ((48, 2, 16), 12, 0.3)
    assert list(forward["window_size"]) == [3, 0] and forward["cu_seq_q"].dtype == torch.int32


def test_lengths_fall_into_few_buckets_with_little_padding():
    lengths = range(1, 32_769)
    assert len({bucket(length) for length in lengths}) == 28
    assert all(length <= bucket(length) <= max(length + 127, length * 1.25) for length in lengths)
