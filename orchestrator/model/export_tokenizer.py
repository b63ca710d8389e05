"""This module writes an export's tokenizer, so that it loads wherever the source's did.

It copies the source's files, because `transformers` 5 saves a tokenizer in a form that version 4
cannot load, and leaves out files such as tokenizer.model.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.data.templates.chat import PLAIN_TEMPLATE
from orchestrator.data.tokenizer import NoTokenizer, Tokenizer
from orchestrator.model.chat_template import write_templates
from orchestrator.model.loading import Model
from orchestrator.model.source_files import TOKENIZER_CONFIG, to_json, write_files

GENERIC_CLASS, OLD_GENERIC_CLASS = "TokenizersBackend", "PreTrainedTokenizerFast"
SPECIAL = "additional_special_tokens"
TOKEN_FIELDS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"


def write_tokenizer(model: Model, folder: Path, *, for_chat: bool, max_length: int = 0) -> None:
    """Writes the tokenizer, and with `for_chat` the template that training used.

    A `model_max_length` below `max_length` is raised to it.
    """
    tokenizer, path = model.tokenizer, folder / TOKENIZER_CONFIG
    if isinstance(tokenizer, NoTokenizer):
        return
    if model.files.tokenizer:
        write_files(model.files.tokenizer, folder)
    else:
        tokenizer.save(folder)
    original = json.loads(path.read_bytes()) if path.exists() else {}
    fields = original | _class_fields(model, original)
    _use_old_token_fields(fields)
    if tokenizer.new_tokens:
        _add_new_tokens(tokenizer, fields, folder)
    if (fields.get("model_max_length") or max_length) < max_length:
        fields["model_max_length"] = max_length
    # A template writes special tokens as text, and so does data that uses new tokens.
    keeps_tokens = for_chat or not tokenizer.hf_tokenizer.split_special_tokens
    if keeps_tokens and fields.get("split_special_tokens"):
        fields["split_special_tokens"] = False
    if tokenizer.has_other_template or (for_chat and not tokenizer.chat_template):
        write_templates(tokenizer.chat_template or PLAIN_TEMPLATE, folder)
        fields.pop("chat_template", None)
    if fields != original:
        path.write_bytes(to_json(fields))


def write_processor(model: Model, folder: Path) -> None:
    write_files(model.files.processor, folder)
    if model.tokenizer.has_other_template:
        with _edited(folder / "processor_config.json") as fields:
            fields.pop("chat_template", None)


def _add_new_tokens(tokenizer: Tokenizer, fields: dict[str, Any], folder: Path) -> None:
    """Adds the tokens to each file that lists tokens, because programs read different ones."""
    added = {
        id_: {name: getattr(token, name) for name in TOKEN_FIELDS}
        for id_, token in sorted(tokenizer.hf_tokenizer.added_tokens_decoder.items())
    }

    def mark_special(fields: dict[str, Any]) -> None:
        fields[SPECIAL] = [*(fields.get(SPECIAL) or ()), *tokenizer.new_tokens]

    mark_special(fields)
    # With this field, `transformers` skips special_tokens_map.json, so it is never introduced.
    if "added_tokens_decoder" in fields:
        fields["added_tokens_decoder"] = {str(id_): token for id_, token in added.items()}
    elif not any((folder / name).exists() for name in ("tokenizer.json", "added_tokens.json")):
        (folder / "added_tokens.json").write_text("{}")
    with _edited(folder / "special_tokens_map.json") as special:
        mark_special(special)
    with _edited(folder / "added_tokens.json") as ids:
        ids |= {t: tokenizer.hf_tokenizer.convert_tokens_to_ids(t) for t in tokenizer.new_tokens}
    with _edited(folder / "tokenizer.json") as backend:
        listed = {token["id"]: token for token in backend.get("added_tokens") or ()}
        listed = {id_: {"id": id_} | token for id_, token in added.items()} | listed
        backend["added_tokens"] = [listed[id_] for id_ in sorted(listed)]


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the fields of a JSON file, and saves them afterwards if that file exists."""
    yield (fields := json.loads(path.read_bytes()) if path.exists() else {})
    if path.exists():
        path.write_bytes(to_json(fields))


def _class_fields(model: Model, fields: dict[str, Any]) -> dict[str, Any]:
    """Names the class that training used, unless the source's name leads to it here too."""
    import transformers

    hf_tokenizer, declared = model.tokenizer.hf_tokenizer, fields.get("tokenizer_class")
    is_built_in = declared and hasattr(transformers, declared.removesuffix("Fast"))
    if "auto_map" in fields or (is_built_in and declared != GENERIC_CLASS):
        return {}
    if (used := type(hf_tokenizer).__name__) != GENERIC_CLASS:
        return {"tokenizer_class": used}
    # By default, version 4 of this class returns token_type_ids, which `generate` rejects.
    inputs = list(hf_tokenizer.model_input_names)
    return {"tokenizer_class": OLD_GENERIC_CLASS, "model_input_names": inputs}


def _use_old_token_fields(fields: dict[str, Any]) -> None:
    """Renames the fields for special tokens as version 4 has them. Version 5 reads both forms."""
    if isinstance(fields.get("extra_special_tokens"), list):
        fields[SPECIAL] = fields.pop("extra_special_tokens")
    if named := fields.pop("model_specific_special_tokens", None):
        fields["extra_special_tokens"] = named
