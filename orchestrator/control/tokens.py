"""Getting a run's tokens: from a cache, or by building one here or on the cluster."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.config.places import is_url, scratch
from orchestrator.config.schema import Config
from orchestrator.config.words import counted
from orchestrator.data import cache, corpus
from orchestrator.data.cache import Recipe
from orchestrator.data.sequences import Sequences
from orchestrator.data.tokenizer import ByteTokenizer
from orchestrator.record.display import Display
from orchestrator.record.folder import RunFolder
from strategies import UserError

if TYPE_CHECKING:
    from orchestrator.engine.model import Model

PREPARED = Path("runs/tokens")
"""Where `prepare` writes if it is given no folder. Every run looks there."""
WORTH_A_CLUSTER = 2**30
"""Bytes of files."""


class Tokens(NamedTuple):
    trained: Path
    held_out: Path | None
    """The cache whose held-out sequences are evaluated."""

    @property
    def is_packed(self) -> bool:
        held_out = self.held_out and Sequences(self.held_out, held_out=True)
        return Sequences(self.trained).is_packed or bool(held_out and held_out.is_packed)


def tokenise(config: Config, model: "Model", folder: RunFolder | None, display: Display) -> Tokens:
    data = config.data
    run = config.run.dir
    own = (scratch(run) if is_url(run) else Path(run)) / "tokens" if run else PREPARED
    root = Path(data.cache_dir or own)
    recipe = Recipe(data, model.tokenizer, model.text_config.vocab_size, root.resolve())
    version = cache.VERSION
    if folder:
        version = 1 if folder.facts.get("tokens") == recipe.name(1) else version
        folder.hold_to(recipe.name(version))
    trained = _found_or_built(recipe, version, config, display)
    for path, size in zip(recipe.sources, cache.about(trained).get("groups", ()), strict=False):
        if not size:
            raise UserError(f"{path.path} gives no sequence to train on.")
    held_out = trained if data.eval_fraction else None
    if data.eval_path:
        held_out = _found_or_built(
            replace(recipe, all_held_out=True), cache.VERSION, config, display
        )
    if held_out and not Sequences(held_out, held_out=True).has_a_target:
        raise UserError(
            f"data.eval_fraction={data.eval_fraction} holds out no target. "
            "It takes the last rows of each file, "
            "and never the first. Raise it, or set data.eval_path."
        )
    tokens = Tokens(trained, held_out)
    _describe(recipe, tokens, display)
    return tokens


def _found_or_built(recipe: Recipe, version: int, config: Config, display: Display) -> Path:
    for root in (recipe.root, PREPARED.resolve()):
        if (found := root / recipe.name(version)).is_dir():
            return found
    with ExitStack() as stack:
        pool = None
        if recipe.size >= WORTH_A_CLUSTER:
            from orchestrator.cluster.connect import address_of, connect
            from orchestrator.cluster.tokenising import on_the_cluster

            if address_of(config.cluster):
                stack.enter_context(connect(config.cluster))
                pool = on_the_cluster
        progress = stack.enter_context(display.working("Tokenising", recipe.size))
        return recipe.build(version, pool, progress)


def _describe(recipe: Recipe, tokens: Tokens, display: Display) -> None:
    data, sequences, about = recipe.data, Sequences(tokens.trained), cache.about(tokens.trained)
    files, counts = list(corpus.files_of(recipe.sources)), about["counts"]
    names = ", ".join(Path(file.name.partition("?")[0]).name for file in files[:3])
    names += f" and {counted(len(files) - 3, 'more file')}" if files[3:] else ""
    unit = "tokens (bytes)" if isinstance(recipe.tokenizer, ByteTokenizer) else "tokens"
    full = sequences.tokens / (len(sequences) * int(data.seq_len))
    lines = [
        f"{names or 'the documentation of Python'}: {sequences.tokens:,} {unit} in "
        f"{counted(len(sequences), 'sequence')} of up to {data.seq_len:,}, {full:.1%} full"
    ]
    if left_out := [name for source in recipe.sources for name in source.left_out]:
        more = f" and {len(left_out) - 3:,} more" if left_out[3:] else ""
        lines.append(f"Not read: {', '.join(left_out[:3])}{more}")
    if about.get("sample") or counts["without_target"]:
        lines.append(
            f"Of {counted(counts['rows'], 'row')}, {counts['cut']:,} cut at data.seq_len and "
            f"{counts['without_target']:,} without a target"
        )
    if counts["shortened"]:
        rows = counted(counts["shortened"], "row")
        lines.append(f"The chat template leaves out the tools or the last reasoning of {rows}")
    if counts["conversations"] and not recipe.tokenizer.own_template:
        lines.append("The tokenizer has no chat template, so it is given a plain one")
    if recipe.tokenizer.warning:
        lines.append(recipe.tokenizer.warning)
    if tokens.held_out:
        held_out = Sequences(tokens.held_out, held_out=True)
        lines.append(
            f"Held out: {held_out.tokens:,} tokens in {counted(len(held_out), 'sequence')}"
        )
    display.say("\n".join(lines), "Data")
    if about.get("sample"):
        display.sample(about["sample"])
