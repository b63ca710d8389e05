"""Weights from a Hugging Face folder, read slice by slice from its safetensors files."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from orchestrator.state.boxes import MODEL, Box
from strategies import UserError
from strategies.skeleton import skeleton

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ROWS = 4096
"""Of a matrix that are compared at a time."""


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX).exists()


class Pretrained:
    """Applies the mapping that `transformers` keeps between names in files and in modules.

    Most tensors are only renamed, and a rank reads just its slice. Some are put together from
    several, such as one layer's experts, and those are converted whole, one at a time.
    """

    def __init__(self, config: Any, folder: Path) -> None:
        self._model, self._folder = skeleton(config), folder
        self._files = _locate_tensors(folder)
        self._renamed: dict[str, str] = {}
        self._twins: dict[str, str] = {}
        self._converters: dict[str, tuple[str, Any]] = {}
        self._converted: dict[str, Tensor] = {}
        self._map_names()

    def _map_names(self) -> None:
        state = self._model.state_dict(keep_vars=True)
        first_name = {id(tensor): name for name, tensor in reversed(state.items())}
        mapping = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in mapping if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in mapping if isinstance(rule, loading.WeightConverter)]
        rename = partial(
            loading.rename_source_key,
            base_model_prefix=self._model.base_model_prefix,
            meta_state_dict=state,
        )
        for key in sorted(self._files, key=loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters)
            if name not in state:
                name, pattern = rename(key, [], [])
            if name in state and pattern is None:
                self._renamed[name] = key
                if (first := first_name[id(state[name])]) != name:  # tied: either name will do
                    self._renamed.setdefault(first, key)
                    self._twins[name] = first
            elif name in state:
                if name not in self._converters:
                    rule = next(rule for rule in converters if pattern in rule.source_patterns)
                    entry, first = (name, copy.deepcopy(rule)), rule.target_patterns[0]
                    self._converters |= {
                        name.replace(first, t): entry for t in rule.target_patterns
                    }
                    self._converters[name] = entry
                self._converters[name][1].add_tensor(name, key, pattern, partial(self._read, key))

    def check(self, *, ties: bool) -> None:
        """Refuses files that lack a parameter, hold it in another shape, or hold two of it."""
        for name, parameter in self._model.named_parameters():
            if name in self._renamed:
                with safe_open(self._files[self._renamed[name]], "pt") as file:
                    shape = tuple(file.get_slice(self._renamed[name]).get_shape())
                if shape != parameter.shape:
                    raise UserError(
                        f"{self._folder}: config.json gives {name} the shape "
                        f"{tuple(parameter.shape)}, but the weights have {shape}. "
                        "Use the config.json that was saved with them."
                    )
            elif name not in self._converters:
                raise UserError(
                    f"The weights in {self._folder} lack {name}. "
                    f"Point model.path at a whole {type(self._model).__name__}."
                )
        for name, twin in self._twins.items() if ties else ():
            if not self._are_equal(self._renamed[name], self._renamed[twin]):
                raise UserError(
                    f"{self._folder}: config.json ties {name} to {twin}, but the weights have two "
                    "different tensors. Set tie_word_embeddings to false there."
                )

    def _are_equal(self, key: str, other: str) -> bool:
        with safe_open(self._files[key], "pt") as file:
            rows = file.get_slice(key).get_shape()[0]
        blocks = ((slice(row, min(row + ROWS, rows)),) for row in range(0, rows, ROWS))
        return key == other or all(self._read(key, b).equal(self._read(other, b)) for b in blocks)

    def fill(self, box: Box) -> None:
        name = box.name.removeprefix(MODEL)
        if name in self._renamed:
            box.data.copy_(self._read(self._renamed[name], box.slices))
        elif name in self._converters:
            box.data.copy_(self._convert(name)[box.slices])
        # What is left is a buffer that the files omit. It keeps the value that it was built with.

    def _read(self, key: str, slices: tuple[slice, ...] = ()) -> Tensor:
        with safe_open(self._files[key], "pt") as file:
            return file.get_slice(key)[slices] if slices else file.get_tensor(key)

    def _convert(self, name: str) -> Tensor:
        if name not in self._converted:
            self._converted = {}
            first, converter = self._converters[name]
            readers = copy.copy(converter.collected_tensors)  # converting uses them up
            made = converter.convert(first, model=self._model, config=self._model.config)
            converter.collected_tensors = readers
            self._converted = {n: t[0] if isinstance(t, list) else t for n, t in made.items()}
        return self._converted[name]


def weight_files(folder: Path) -> set[str]:
    if (folder / SINGLE_FILE).exists():
        return {SINGLE_FILE}
    with _reading(folder):
        return set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())


def _locate_tensors(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name in weight_files(folder):
        with _reading(folder), safe_open(folder / name, "pt") as file:
            files |= dict.fromkeys(file.keys(), folder / name)
    return files


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(
            f"Cannot read the weights in {folder}: {error}. Fetch them again."
        ) from None
