"""This module reads the template that `model.chat_template` names, and checks it."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.values import brief
from orchestrator.config.yaml_file import read_text
from orchestrator.data.templates.template import ANSWERED, ASKED, Template, render
from orchestrator.data.tokenizer import NoTokenizer, Tokenizer
from orchestrator.model.hub import fetch
from strategies import UserError

Templates = str | dict[str, str]  # A tokenizer may have several templates, each with a name.
KEY = "model.chat_template"
DEFAULT_FILE, OTHERS_FOLDER = "chat_template.jinja", "additional_chat_templates"
JSON_FILES = "tokenizer_config.json", "chat_template.json"
MAX_FILE_BYTES, MAX_TEMPLATE_CHARACTERS = 32 * 2**20, 2**18
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.jinja)(?<!\.jinja2)(?<!\.j2)(?<!\.json)(?<!\.txt)")
CONTROL_TOKEN = re.compile(r"<[^\s<>]{2,40}>|\[/?[A-Z_]{3,40}\]")


def find_template(name: str, saved: Templates | None) -> Templates:
    """Returns the template. A resumed run has `saved` its own, and checks a file against that."""
    if saved and not Path(name).exists():
        return saved
    template = _read(_locate(name), name)
    if saved and template != saved:
        raise UserError(
            f"The template in {name} has changed since the run began. Put the earlier one back "
            "(run.json has it), or start a new run in another run.dir."
        )
    return template


def use_template(tokenizer: Tokenizer, templates: Templates, name: str) -> None:
    """Gives the tokenizer the template, unless that fails on a trial or has no usable end token."""
    if isinstance(tokenizer, NoTokenizer):
        raise UserError(f"{KEY} needs a tokenizer, and the model has none. Set model.tokenizer.")
    tokenizer.use_template(templates)
    template = _default(tokenizer)
    if ANSWERED not in template.example:
        reason = "it leaves out the text of the turns"
        try:
            turns = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
            render(tokenizer.hf_tokenizer, tokenizer.hf_tokenizer.get_chat_template(), turns, {})
        except UserError as error:
            line = getattr(cause := error.__context__, "lineno", None)
            reason = (f"in line {line}, " if line else "") + brief(str(cause)).rstrip(".")
        raise UserError(
            f"The template in {name} cannot write a question and its answer: {reason}. "
            f"Correct it, or change {KEY}."
        )
    after_answer = template.example.partition(ANSWERED)[2]
    end = CONTROL_TOKEN.match(after_answer.lstrip())
    missing = missing_tokens(tokenizer)
    if end and end[0] in missing and not (template.end and template.end in after_answer):
        raise UserError(
            f"The template in {name} ends a turn with {end[0]}, which is not a token of this "
            f"tokenizer, so the model could not stop there. {adding_advice(tokenizer, missing)}"
        )


def missing_tokens(tokenizer: Tokenizer) -> list[str]:
    """Returns the control tokens that the template writes, and that the tokenizer would split."""
    vocabulary = tokenizer.hf_tokenizer.get_vocab()
    written = dict.fromkeys(CONTROL_TOKEN.findall(_default(tokenizer).example))
    return [token for token in written if token not in vocabulary]


def adding_advice(tokenizer: Tokenizer, missing: list[str]) -> str:
    tokens = ",".join([*tokenizer.new_tokens, *missing])
    return f"Add the template's tokens with {shlex.quote(f'model.new_tokens=[{tokens}]')}."


def write_templates(templates: Templates, folder: Path) -> None:
    """Replaces the templates among an export's tokenizer files."""
    for file in [*folder.glob(f"{OTHERS_FOLDER}/*"), *folder.glob(JSON_FILES[1])]:
        file.unlink()
    for name, text in (
        templates if isinstance(templates, dict) else {"default": templates}
    ).items():
        file = folder / (DEFAULT_FILE if name == "default" else f"{OTHERS_FOLDER}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")


def _default(tokenizer: Tokenizer) -> Template:
    hf_tokenizer = tokenizer.hf_tokenizer
    return Template(hf_tokenizer, hf_tokenizer.get_chat_template(), tokenizer.stop_ids)


def _locate(name: str) -> Path:
    if not Path(name).exists() and not HUB_ID.fullmatch(name):
        raise UserError(
            f"{KEY}={brief(name)} does not exist. Give a file, a model's folder, or the Hugging "
            "Face id of a model that has the template, such as Qwen/Qwen3-8B."
        )
    return fetch(KEY, name, [DEFAULT_FILE, f"{OTHERS_FOLDER}/*.jinja", *JSON_FILES], None)


def _read(path: Path, name: str) -> Templates:
    """Reads a file, or the files of a folder in the order in which `transformers` prefers them."""
    if not path.is_dir():
        found = _in_file(path)
    else:
        files = (path / file for file in (DEFAULT_FILE, *JSON_FILES) if (path / file).exists())
        found = next(filter(None, map(_in_file, files)), {})
        for file in sorted(path.glob(f"{OTHERS_FOLDER}/*.jinja")):
            found[file.stem] = _in_file(file).get("default", "")
    if "default" not in found:
        what = "no chat template called default" if found else "no chat template"
        raise UserError(
            f"{name} has {what}. Set {KEY} to a {DEFAULT_FILE}, or to an instruct model."
        )
    for label, text in found.items():
        if not re.fullmatch(r"[\w-]{1,99}", label) or len(text) > MAX_TEMPLATE_CHARACTERS:
            raise UserError(
                f"{name} has a template with more than {MAX_TEMPLATE_CHARACTERS:,} characters, or "
                f"with a name that is not one word. Correct it, or change {KEY}."
            )
    return found if len(found) > 1 else found["default"]


def _in_file(path: Path) -> dict[str, str]:
    """Returns a file's templates by name. One that was copied out of JSON may still be quoted."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is not a text file of at most 32 MiB. Check {KEY}.")
        content: Any = read_text(path).replace("\r\n", "\n")
        if path.suffix.lower() == ".json":
            content = json.loads(content)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}. Correct it, or change {KEY}.") from None
    with suppress(ValueError, TypeError):
        content = json.loads(content)
    match content.get("chat_template") if isinstance(content, Mapping) else content:
        case str(text) if text.strip():
            return {"default": text}
        case [*entries] if all(isinstance(entry, Mapping) for entry in entries):
            return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {}
