"""Tries conversations of every form on chat templates: `python -m benchmarks.templates FOLDER`.

Each `.jinja` file in the folder gets a tokenizer of bytes and of the template's special tokens.
`--models` adds the real tokenizers of models. Every form is tried alone, and then in random
combinations. The judge is `tests/support/template_judge.py`. The exit status is 1 if any is wrong.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import print_table
from orchestrator.config.schema import ModelConfig
from orchestrator.model.loading import find_model
from tests.support.conversations import FORMS, random_forms
from tests.support.template_judge import Judge, tokenizer_for

VERDICTS = ("trained", "counted", "refused", "wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="*", default=[], help="Hub ids or folders")
    parser.add_argument("--random", type=int, default=200, help="combinations for each template")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizers = {
            file.stem: tokenizer_for(file.read_text(encoding="utf-8"), Path(scratch, file.stem))
            for file in sorted(given.folder.glob("*.jinja"))
        }
    for name in given.models:
        tokenizers[name] = find_model(ModelConfig(path=name), None, weights=False).tokenizer
    if not tokenizers:
        parser.error(f"{given.folder} has no .jinja file")
    draw = random.Random(0)
    cases = [{form} for form in FORMS] + [random_forms(draw) for _ in range(given.random)]
    counts = {name: Counter[str]() for name in tokenizers}
    for name, tokenizer in tokenizers.items():
        judge = Judge(tokenizer)
        for seed, forms in enumerate(cases):
            verdict = judge.verdict(forms, seed)
            counts[name][verdict.partition(":")[0]] += 1
            if verdict not in VERDICTS:
                print(f"{name}, seed {seed}, {sorted(forms)}: {verdict}")
    counts["All"] = sum(counts.values(), Counter())
    print_table(
        f"{len(cases)} conversations on each of {len(tokenizers)} templates",
        ["Template", "Trained whole", "Trained, with fields counted", "Refused rightly", "Wrong"],
        ([name, *(found[verdict] for verdict in VERDICTS)] for name, found in counts.items()),
    )
    raise SystemExit(bool(counts["All"]["wrong"]))


if __name__ == "__main__":
    main()
