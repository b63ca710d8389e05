"""This module checks that a run's model is still the one that the run began with.

run.json describes that model under "base". A run from before that field gets it when it resumes.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.model.loading import Model
from orchestrator.state.initial_weights import InitialWeights
from strategies import UserError
from strategies.text_part import is_only_multimodal

IGNORED_FIELDS = {"transformers_version", "_name_or_path", "use_cache", "auto_map"}
IGNORED_FIELDS |= {"bos_token_id", "eos_token_id"}  # The tokenizer decides these.
"""Training does not depend on these fields of config.json."""


def pin_base_model(
    initial: InitialWeights, model: Model, metadata: dict[str, Any], *, has_checkpoint: bool
) -> InitialWeights:
    """Records the model in `metadata`, or raises a `UserError` if it differs from the record.

    The result has the fingerprint of the weights, which is checked whenever they are read again.
    """
    metadata["tokenizer"] = _tokenizer_fingerprint(model)
    if not model.folder:
        return initial
    base = metadata.setdefault("base", {})
    config = dict(_flattened(model.files.config or {}))
    before = dict(_flattened(base.setdefault("config", config)))
    for name in before | config:
        if (old := json.dumps(before.get(name))) != (new := json.dumps(config.get(name))):
            raise UserError(
                f"{model.folder / 'config.json'} has changed since the run began: {name} was "
                f"{old}, and is now {new}. Put that back, or start a new run in another run.dir."
            )
    if "weights" not in base and metadata.get("pretrained", model.pretrained) == model.pretrained:
        base["weights"] = initial.current_fingerprint()
        return replace(initial, fingerprint=base["weights"])
    initial = replace(initial, fingerprint=base.get("weights", "unknown"))
    # A checkpoint has all the weights, except under LoRA or if a vision tower was left out.
    needs_weights = not initial.loads_weights and (initial.lora or not has_checkpoint)
    if needs_weights or is_only_multimodal(model.config):
        initial.check_unchanged()
    return initial


def _tokenizer_fingerprint(model: Model) -> str:
    described = json.dumps([model.tokenizer.identity, model.tokenizer.chat_template])
    return hashlib.sha256(described.encode()).hexdigest()[:24]


def check_tokenizer(model: Model, metadata: dict[str, Any]) -> None:
    """Raises a `UserError` if the tokenizer changed. A resume checks that through its tokens."""
    if metadata.get("tokenizer") not in (None, _tokenizer_fingerprint(model)):
        raise UserError(
            "The tokenizer or its chat template has changed since the run began, so the export "
            "would not match what was trained. Put the earlier files back."
        )


def _flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict) and name not in IGNORED_FIELDS:
            yield from _flattened(value, f"{prefix}{name}.")
        elif name not in IGNORED_FIELDS:
            yield prefix + name, value
