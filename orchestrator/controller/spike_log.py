"""This module writes the `spike` event, which names the data that a step's rows came from."""

from math import isfinite
from typing import Any

from orchestrator.common.format import numbered, pluralize
from orchestrator.controller.event_log import EventLog
from orchestrator.data.origins import Origin, RowOrigins
from orchestrator.data.tokens.blocks import DamagedCache
from orchestrator.data.version import version_of
from orchestrator.protocol.guards import Spike
from orchestrator.protocol.spec import TrainSpec

MAX_DOCUMENTS = 1000  # The event lists this many documents, and all of the files.
SHOWN_FILES, SHOWN_DOCUMENTS = 3, 12


class SpikeLog:
    """This class reads nothing until the first spike."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._origins: RowOrigins | None = None

    def write(self, spec: TrainSpec, spike: Spike) -> None:
        origins = self._origins_of(spec, spike.step)
        files = list(dict.fromkeys(origin.file for origin in origins))
        documents = [origin._asdict() for origin in origins if origin.document]
        fields: dict[str, Any] = vars(spike) | {"files": files}
        fields["documents"] = documents[:MAX_DOCUMENTS]
        sentences = [*_what_happened(spike), _describe_rows(origins, files)]
        self._log.notify(" ".join(sentences), "Spike", "spike", **fields)

    def _origins_of(self, spec: TrainSpec, step: int) -> list[Origin]:
        try:
            version = version_of(self._log.folder.metadata)
            self._origins = self._origins or RowOrigins(spec.tokens, spec.config, version)
            return self._origins.of_step(step)
        except DamagedCache:  # A rank that reads the damage has it repaired, so open it anew.
            self._origins = None
            return []


def _what_happened(spike: Spike) -> list[str]:
    is_finite = isfinite(spike.loss) and isfinite(spike.grad_norm)
    numbers = f"loss {spike.loss:.4g}, gradient norm {spike.grad_norm:.4g}"
    sentences = [f"Step {spike.step} {'spiked' if is_finite else 'was not finite'}: {numbers}."]
    if spike.replayed and spike.on_other_gpus:
        sentences.append("Other GPUs got the same result, so the hardware is not the cause.")
    elif spike.replayed:
        sentences.append("A replay on the same GPUs got the same result.")
    sentences.append("Its update is left out." if spike.skipped else "Its update is applied.")
    return sentences


def _describe_rows(origins: list[Origin], files: list[str]) -> str:
    if not files:
        return "The token cache is damaged, so the files of its rows are not known."
    parts = []
    for file in files[:SHOWN_FILES]:
        numbers = {origin.document for origin in origins if origin.file == file and origin.document}
        is_short = len(numbers) <= SHOWN_DOCUMENTS
        which = numbered("document", numbers) if is_short else pluralize(len(numbers), "document")
        parts.append(f"{file} ({which})" if numbers else file)
    rest = f" and {pluralize(more, 'more file')}" if (more := len(files[SHOWN_FILES:])) else ""
    return f"Its rows came from {', '.join(parts)}{rest}."
