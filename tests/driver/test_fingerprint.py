"""A driver adopts workers only if its fingerprint of the config and the code is theirs."""

from dataclasses import replace

from orchestrator.commands.setup.fingerprint import fingerprint
from orchestrator.config.values import with_overrides
from tests.support.runs import Run, random_rows

CALLBACK = "from orchestrator.engine.callbacks import Callback\nclass Mine(Callback): pass\n"


def test_only_what_the_workers_would_notice_changes_the_fingerprint(tmp_path, llama, monkeypatch):
    (module := tmp_path / "fingerprinted.py").write_text(CALLBACK)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"train.callbacks": "fingerprinted:Mine", "train.precision": "auto"}
    spec = Run.create(tmp_path / "run", llama, random_rows(), settings).spec
    first = fingerprint(spec)

    def with_keys(keys):
        return fingerprint(replace(spec, config=with_overrides(spec.config, keys)))

    # The first plan resolves the precision, so the next driver reads another value.
    assert with_keys({"train.max_minutes": 5, "train.precision": "fp32"}) == first
    assert first not in (with_keys({"train.steps": 9}), with_keys({"optim.lr": 0.5}))
    assert fingerprint(replace(spec, eval_tokens=spec.tokens)) != first
    module.write_text(f"{CALLBACK}CHANGED = True\n")
    assert fingerprint(spec) != first
