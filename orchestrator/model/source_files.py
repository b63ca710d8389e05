"""This module reads the small files of a model's folder that its export starts from.

They are read when the run starts, so the export is right even if the folder changes after that.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strategies import UserError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
Files = Mapping[str, bytes]


@dataclass(frozen=True)
class SourceFiles:
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    model_code: Files = field(default_factory=dict)
    processor: Files = field(default_factory=dict)
    tokenizer: Files = field(default_factory=dict)  # This includes the tokenizer's code.
    has_own_tokenizer: bool = False  # If true, the tokenizer is the one in the model's folder.

    @classmethod
    def read(
        cls, folder: Path | None, tokenizer_folder: Path | None, *, with_code: bool
    ) -> "SourceFiles":
        """Reads the files. Without `with_code`, it drops the `auto_map` that points at code."""
        code = ["*.py"] if with_code else []

        def read(source: Path | None, *patterns: str) -> dict[str, bytes]:
            files = _read(source, patterns) if source else {}
            for name in [name for name in files if name.endswith("config.json")]:
                fields = _parse(Path(source or "", name), files[name])
                if not with_code and (cleaned := _without_auto_map(fields)) != fields:
                    files[name] = to_json(cleaned)
            return files

        configs = {n: json.loads(c) for n, c in read(folder, CONFIG, GENERATION_CONFIG).items()}
        return cls(
            configs.get(CONFIG),
            configs.get(GENERATION_CONFIG),
            read(folder, *code),
            read(folder, *PROCESSOR_FILES),
            read(tokenizer_folder, *TOKENIZER_FILES, *code),
            has_own_tokenizer=bool(folder) and folder == tokenizer_folder,
        )


def to_json(fields: Mapping[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode()


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _read(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    # A copy from macOS has a binary ._NAME beside each file.
    paths = (path for path in paths if not path.name.startswith("."))
    try:
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(content), dict):
            return fields
        raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Correct it, or download it again.") from None


def _without_auto_map(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_auto_map(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name != "auto_map"
    }
