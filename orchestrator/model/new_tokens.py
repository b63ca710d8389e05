"""This module adds tokens to a model's tokenizer, and grows the model's vocabulary to fit it."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.values import brief
from orchestrator.data.tokenizer import NoTokenizer, Tokenizer
from orchestrator.state.new_rows import FIELD, NewRows, new_rows_of
from strategies import UserError

VOCABULARY_FIELDS = "vocab_size", "vocab_size_per_layer_input"


def size_of(tokenizer: Tokenizer) -> int:
    """Returns the rows that a tokenizer needs, which exceed its length if its ids have gaps."""
    return max(tokenizer.hf_tokenizer.get_vocab().values()) + 1


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> list[int]:
    """Adds the tokens, and returns the ids of those that were special tokens already."""
    if isinstance(tokenizer, NoTokenizer):
        raise UserError(
            "model.new_tokens needs a tokenizer, and the model's folder has none. "
            "Set model.tokenizer."
        )
    hf_tokenizer, size = tokenizer.hf_tokenizer, size_of(tokenizer)
    vocabulary, added = hf_tokenizer.get_vocab(), hf_tokenizer.get_added_vocab()
    for token in tokens:
        if token in vocabulary and token not in added:
            raise UserError(
                f"model.new_tokens has {brief(token)}, which is an ordinary token of the tokenizer "
                "already. As a special token it would split every word that contains it. "
                f"Leave it out, or use a spelling such as {brief(f'<|{token}|>')}."
            )
    tokenizer.add_special_tokens([token for token in tokens if token not in added])
    if any(id_ < size for id_ in hf_tokenizer.convert_tokens_to_ids(list(tokenizer.new_tokens))):
        raise UserError(
            "The tokenizer's ids have gaps, so a token of model.new_tokens would get an id that "
            "is taken. Set model.tokenizer to a tokenizer without gaps."
        )
    return [added[token] for token in tokens if token in added]


def grow_vocabulary(config: Any, rows: NewRows) -> None:
    """Notes the new rows in the config, and raises its size if it has too few spare rows."""
    text = config.get_text_config()
    for part in (config, text):
        for name in VOCABULARY_FIELDS:
            if vars(part).get(name) == rows["stored"]:
                setattr(part, name, max(rows["stored"], rows["stop"]))
    text.vocab_size = max(rows["stored"], rows["stop"])  # Some families have this as an alias.
    setattr(text, FIELD, rows)


def grown_fields(config: Any) -> dict[str, int]:
    """Returns the fields of the text model's config.json that `grow_vocabulary` raised."""
    text, rows = config.get_text_config(), new_rows_of(config)
    if not rows or rows["stop"] <= rows["stored"]:
        return {}
    names = (name for name in VOCABULARY_FIELDS if getattr(text, name, None) == rows["stop"])
    return {text.attribute_map.get(name, name): rows["stop"] for name in names}
