"""This module decides whether a mixture of experts trains with its load-balancing loss."""

from typing import Any

from orchestrator.config.schema import Config
from strategies import UserError
from strategies.meta_model import meta_model
from strategies.parallel import moe_aux_loss
from strategies.transformers_internals import find_routers

SWITCH = "output_router_logits"  # `transformers` adds the loss only if this config field is true.


def resolve_router_loss(config: Config, model: Any) -> bool | float:
    """Resolves and checks `train.balancing_loss`. `model` is the `transformers` config."""
    setting = config.train.balancing_loss
    if setting == "auto" and config.model.path:
        return bool(getattr(model.get_text_config(), SWITCH, False))
    if setting == "auto":  # Routers that train from scratch collapse without the loss.
        return bool((config.model.architecture or {}).get(SWITCH, True))
    if setting and not isinstance(setting, bool) and _own_coefficient(model) is None:
        raise UserError(
            f"{config.model.title} has no load-balancing loss, so train.balancing_loss={setting} "
            "would do nothing. Remove that key."
        )
    return setting


def describe_router_loss(config: Config, model: Any) -> str | None:
    """Says which loss applies, or returns None for a model without a load-balancing loss."""
    if not hasattr(model.get_text_config(), SWITCH) or (own := _own_coefficient(model)) is None:
        return None
    if weight := moe_aux_loss.weight(own, config.train.balancing_loss):
        return (
            f"The routers' load-balancing loss is added with a coefficient of {weight:g}. "
            "train.balancing_loss=false turns it off."
        )
    remedy = f"train.balancing_loss=true adds it with the config's coefficient of {own:g}"
    return (
        "The routers' load-balancing loss is off. "
        f"{remedy if own else 'Set train.balancing_loss to a coefficient to add it'}."
    )


def _own_coefficient(config: Any) -> float | None:
    model = meta_model(config)
    coefficient = moe_aux_loss.coefficient(model)
    return coefficient if coefficient is not None and find_routers(model) else None
