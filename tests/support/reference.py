"""This is the independent reference: a plain loop on the stock model, one row at a time."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from strategies.text_part import is_only_multimodal

TOLERANCE = 2e-4


def load_model(folder, **options):
    """Loads the causal LM, or the whole of a multimodal model that has none."""
    is_whole = is_only_multimodal(AutoConfig.from_pretrained(folder))
    kind = AutoModelForMultimodalLM if is_whole else AutoModelForCausalLM
    return kind.from_pretrained(folder, **options)


def adamw(groups):
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6)


def single_process(
    model, rows, steps=3, rates=None, clip=0.5, decay=0.1, held_out=None, optimizer=adamw
):
    """Returns the metrics of each step and the last weights. Every step takes all the rows.

    `model` is a folder or a module.
    """
    if not isinstance(model, torch.nn.Module):
        model = load_model(model, dtype=torch.float32)
    model.train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = optimizer(groups)
    labels = [torch.tensor(row.get("labels", row["input_ids"])) for row in rows]
    targets = sum(int((row[1:] != -100).sum()) for row in labels)
    coefficient = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
    routing = {} if coefficient is None else {"output_router_logits": True}
    is_added = bool(routing and model.config.get_text_config().output_router_logits)
    curve = []
    for rate in rates or [1e-3] * steps:
        loss = aux_loss = 0.0
        for row, wanted in zip(rows, labels, strict=True):
            output = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False, **routing)
            part = F.cross_entropy(output.logits[0, :-1], wanted[1:], reduction="sum") / targets
            loss += part.item()
            if routing and output.aux_loss is not None:
                aux_loss += output.aux_loss.item() / len(rows)
                part = part + is_added * coefficient * output.aux_loss / len(rows)
            part.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        curve.append({"loss": loss, "grad_norm": norm.item(), "target_tokens": targets})
        curve[-1] |= {"aux_loss": aux_loss} if routing else {}
        curve[-1] |= {"eval_loss": loss_on(model, held_out)} if held_out else {}
    return curve, model.state_dict()


@torch.no_grad()
def loss_on(model, rows):
    model.eval()
    each = [torch.tensor([row["input_ids"]]) for row in rows]
    logits = torch.cat([model(input_ids=ids, use_cache=False).logits[0, :-1] for ids in each])
    model.train()
    return F.cross_entropy(logits, torch.cat([ids[0, 1:] for ids in each])).item()


def assert_same_curve(metrics, expected, tolerance=TOLERANCE, keys=None):
    assert len(metrics) == len(expected)
    for key in keys or expected[0]:
        wanted = pytest.approx([line[key] for line in expected], abs=tolerance, rel=0)
        found = [line[key] for line in metrics]
        assert found == wanted, f"{key}: {found} != {wanted}"


def assert_same_weights(weights, expected):
    torch.testing.assert_close(weights, expected, atol=TOLERANCE, rtol=0)


def assert_matches(run, layout, reference, **options):
    curve, weights = reference
    assert_same_curve(run.train(layout, **options), curve)
    assert_same_weights(run.weights(), weights)
