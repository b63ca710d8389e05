"""Loads our exports under another `transformers`: `python -m benchmarks.exports OTHER/bin/python`.

That environment needs torch, `peft` and Pillow too. It writes the source models, we train each for
two steps, and both versions load the exports. The script fails if their logits or tokens differ.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file

from benchmarks.exports_child import CHAT, EXPERTS, FAMILIES, LLAMA3_ROPE, MULTIMODAL, TEXT_SIZES
from benchmarks.harness import print_table
from orchestrator.commands.export import write_results
from orchestrator.record.folder import RunFolder
from strategies.meta_model import find_layers, meta_model
from tests.support.runs import Run, layout

TOLERANCE = 1e-4
SETTINGS = {"data.seq_len": 256, "train.steps": 2, "train.global_batch": 1}
CHANGES = {"model.new_tokens": ["<think>", "<|stop|>"]}
OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
OTHER_ROPE = {"rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 700}}
BUILT_IN: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}},
    "qwen3_moe": EXPERTS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "gemma3_text": FAMILIES["gemma3_text"],
}


def run_child(python: str, *arguments: object) -> str:
    """Runs exports_child.py, and returns the version of its `transformers`."""
    command = [python, "-P", Path(__file__).with_name("exports_child.py"), *arguments]
    return subprocess.check_output(list(map(str, command)), text=True).split()[-1]


def trained(folder: Path, settings: dict[str, Any]) -> Path:
    run = Run.create(folder, "", [{"messages": CHAT}], SETTINGS | settings)
    run.train(layout(len(find_layers(meta_model(run.model.config))[1]), micro_batch=1))
    results = RunFolder(folder / "results")
    results.path.mkdir()
    results.metadata["chat"] = True
    checkpoint = run.spec.checkpoint_dir.latest()
    write_results(run.spec.config, run.model, run.spec.initial_weights, checkpoint, results)
    return results.path / ("adapter" if run.spec.config.lora.rank else "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of the environment with the other version")
    parser.add_argument("models", nargs="*", help="further models to try, as ids or folders")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        version = run_child(arguments.python, "write", root)
        cases: dict[str, dict[str, Any]] = {}
        for family in FAMILIES:
            cases[f"`{family}`"] = {"model.path": str(root / family)}
            cases[f"`{family}`, LoRA adapter"] = cases[f"`{family}`"] | {"lora.rank": 4}
        for family, fields in BUILT_IN.items():
            architecture = {"model_type": family} | TEXT_SIZES | fields
            cases[f"`{family}`, built in"] = {
                "model.path": None,
                "model.architecture": architecture,
            }
        cases |= {path: {"model.path": path, "optim.lr": 1e-5} for path in arguments.models}
        cases |= {f"`{family}`": {"model.path": str(root / family)} for family in MULTIMODAL}
        (template := root / "template.jinja").write_text(OTHER_TEMPLATE)
        changes = CHANGES | {"model.chat_template": str(template)}
        for case, keys in list(cases.items()):
            if keys["model.path"] and "lora.rank" not in keys:
                config = transformers.AutoConfig.from_pretrained(keys["model.path"])
                has_rope = hasattr(config.get_text_config(), "rope_parameters")
                rope = {"model.config": OTHER_ROPE if has_rope else None}
                cases[f"{case}, changed"] = keys | changes | rope
        exports = {c: trained(root / f"run{n}", cases[c]) for n, c in enumerate(cases)}
        results: list[dict[str, Any]] = []
        for python in (sys.executable, arguments.python):
            run_child(python, "read", output := root / f"read{len(results)}", *exports.values())
            results.append(load_file(output))
    ours, theirs = results
    rows = []
    for case, folder in exports.items():
        ids, logits = f"{folder} ids", f"{folder} logits"
        same = ours[ids].equal(theirs[ids])
        rows.append((case, same, (ours[logits] - theirs[logits]).abs().max() if same else 1.0))
    print_table(
        f"Exports under transformers {version} and {transformers.__version__}",
        ["Export", "Token ids", "Largest difference of a logit"],
        [(case, "same" if same else "differ", f"{gap:.0e}") for case, same, gap in rows],
    )
    sys.exit(any(not gap <= TOLERANCE for *_, gap in rows))


if __name__ == "__main__":
    main()
