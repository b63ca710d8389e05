"""`train` and `export` keep the best step and stop early, where a plain loop says they should."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import UserError, export, load_config, prepare, train
from orchestrator.record.logs import read_lines
from tests.support.overfitting import EVERY, HELD_OUT, PATIENCE, Overfitting, held_out_loss
from tests.support.reference import TOLERANCE
from tests.support.runs import save_rows
from tests.support.without_cluster import ONE_GPU, without_cluster  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_cluster")


def close_to(value):
    return pytest.approx(value, abs=TOLERANCE, rel=0)


def events(folder, kind):
    return read_lines(folder / "events.jsonl", f'"kind": "{kind}"')


def steps(folder):
    return [line["step"] for line in read_lines(folder / "metrics.jsonl")]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def assert_exports(folder, step, case):
    assert json.loads((folder / "model/export.json").read_text()) == {"step": step}
    assert held_out_loss(folder / "model") == close_to(case.losses[step])


def resume(folder, *keys):
    return train(load_config([f"run.dir={folder}", *keys]))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Overfitting.create(tmp_path_factory.mktemp("case"))


@pytest.fixture(scope="module")
def patient(case, tmp_path_factory, without_cluster):  # noqa: F811
    """Returns a run that was stopped after one step and resumed, and that patience then ended."""
    folder = tmp_path_factory.mktemp("patient") / "run"
    keys = f"train.patience={PATIENCE}", "checkpoint.every_steps=1", "train.max_minutes=9"
    keys += ("log.tensorboard=true",)
    assert resume(folder, *case.overrides, *ONE_GPU, *keys).status == "stopped"
    return resume(folder)


@pytest.fixture
def folder(patient, tmp_path):
    return shutil.copytree(patient.run_dir, tmp_path / "run")


def test_patience_ends_the_run_and_the_best_step_is_exported(case, patient):
    folder, best, last = patient.run_dir, case.best_step, case.last_step
    assert (patient.status, patient.reason, patient.step) == ("done", "patience", last)
    assert steps(folder) == list(range(1, last + 1))
    assert saved_steps(folder) == [best, last - 1, last]
    assert_exports(folder, best, case)

    (before,) = events(folder, "evaluation")
    evaluated = [before, *read_lines(folder / "metrics.jsonl", "eval_loss")]
    losses = {line["step"]: line["eval_loss"] for line in evaluated}
    assert losses == close_to({step: loss for step, loss in case.losses.items() if step <= last})
    assert before["eval_loss_by_source"] == close_to(case.by_source(case.model))
    by_source = evaluated[best // EVERY]["eval_loss_by_source"]
    assert by_source == close_to(case.by_source(folder / "model"))

    finish = {"status": "done", "reason": "patience", "step": last, "best_eval_loss": losses[best]}
    finish |= {"best_step": best, "exported_step": best}
    assert events(folder, "finish")[-1].items() >= finish.items()
    change = (
        f"from {losses[0]:.4f} before training to {losses[best]:.4f} at step {best}, the export"
    )
    assert change in (folder / "report.html").read_text()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert {one.step: one.value for one in board.Scalars("eval_loss")} == close_to(losses)


def test_the_same_command_trains_nothing_and_more_patience_goes_on(case, folder, capsys):
    assert resume(folder).reason == "patience" and len(steps(folder)) == case.last_step
    said = " ".join(capsys.readouterr().out.split())
    assert "Training helped" in said and "has overfitted" in said and "Train longer" not in said
    assert f"at step {case.best_step} (the best)" in said

    result = resume(folder, f"train.patience={PATIENCE + 1}")
    assert (result.step, result.exported_step) == (case.last_step + EVERY, case.best_step)
    result = resume(folder, "train.patience=null", f"train.steps={result.step + 1}")
    assert (result.reason, result.exported_step) == (None, case.best_step)
    assert steps(folder) == list(range(1, result.step + 1))


def test_export_takes_the_step_that_is_named(case, folder):
    best, last = case.best_step, case.last_step
    for wanted, step in ("last", last), (best, best), (last, last), ("auto", best):
        export(load_config([f"run.dir={folder}", f"export.step={wanted}"]), quiet=True)
        assert_exports(folder, step, case)
        assert f"at step {step}, the exported model" in (folder / "report.html").read_text()
    with pytest.raises(UserError, match=f"no checkpoint of step 1.*: {best}, {last - 1}, {last}"):
        export(load_config([f"run.dir={folder}", "export.step=1"]))


def test_checkpoint_load_takes_the_step_that_the_run_exported(case, folder, tmp_path):
    keys = *case.overrides, *ONE_GPU, f"checkpoint.load={folder}", "train.steps=1"
    (before,) = events(resume(tmp_path / "next", *keys).run_dir, "evaluation")
    assert before["eval_loss"] == close_to(case.losses[case.best_step])
    shutil.rmtree(folder / f"checkpoints/step-{case.best_step:08d}")
    with pytest.raises(UserError, match="its checkpoint is no longer in"):
        resume(tmp_path / "third", *keys)


def test_no_other_step_is_exported_in_place_of_a_lost_best(case, folder):
    best = folder / f"checkpoints/step-{case.best_step:08d}"
    next(best.glob("*.distcp")).write_bytes(b"")
    for command in (train, export):
        with pytest.raises(UserError, match=f"{best.name} is damaged"):
            command(load_config([f"run.dir={folder}"]))
    shutil.rmtree(best)
    with pytest.raises(UserError, match="its checkpoint is no longer in"):
        resume(folder)
    assert_exports(folder, case.best_step, case)


def test_a_corrupt_last_checkpoint_leads_to_the_same_end(case, folder):
    (folder / f"checkpoints/step-{case.last_step:08d}/checkpoint.json").write_text("")
    result = resume(folder)
    assert (result.step, result.exported_step) == (case.last_step, case.best_step)
    assert steps(folder)[-2:] == [case.last_step] * 2 and len(events(folder, "damaged")) == 1


def test_other_held_out_data_starts_the_choice_again(case, folder, tmp_path, capsys):
    other = save_rows(tmp_path / "other.jsonl", HELD_OUT["a"][:1])
    result = resume(folder, f"data.eval_path={other}", f"train.steps={case.last_step + 1}")
    assert result.exported_step == result.best_step == case.last_step + 1
    said = capsys.readouterr().out
    assert "held-out data has changed" in said and "before training" not in said
    assert "None is known from before training" in (folder / "report.html").read_text()


def test_a_run_that_does_not_keep_its_best_step(case, tmp_path, capsys):
    folder, last = tmp_path / "run", case.last_step
    keys = f"train.patience={PATIENCE}", "checkpoint.keep_best=false"
    result = resume(folder, *case.overrides, *ONE_GPU, *keys)
    assert (result.best_step, result.exported_step) == (case.best_step, last)
    assert saved_steps(folder) == [last] and "keep_best=true" in capsys.readouterr().out
    with pytest.raises(UserError, match=f"Step {case.best_step} .* was not kept"):
        export(load_config([f"run.dir={folder}", "export.step=best"]))
    with pytest.raises(UserError, match="The run has ended"):
        resume(folder, "checkpoint.keep_best=true")
    result = resume(
        folder,
        "checkpoint.keep_best=true",
        f"train.patience={PATIENCE + 1}",
        f"train.steps={last + EVERY}",
    )
    assert_exports(folder, last + EVERY, case)
    assert f"among the steps after {last}" in capsys.readouterr().out


def test_a_run_that_only_does_harm_says_so(case, tmp_path, capsys):
    unseen = save_rows(tmp_path / "unseen.jsonl", [{"input_ids": list(range(100, 120))}])
    keys = f"data.eval_path={unseen}", "train.steps=2"
    result = resume(tmp_path / "run", *case.overrides, *ONE_GPU, *keys)
    said = capsys.readouterr().out
    assert result.best_step == 2 and "did not help" in said and "Train longer" not in said


def test_only_evaluate_may_replace_the_held_out_fraction_of_a_run(case, tmp_path):
    keys = *case.overrides, *ONE_GPU, "data.eval_path=null", "data.eval_fraction=0.3"
    folder = resume(tmp_path / "run", *keys, "train.steps=1").run_dir
    config = load_config({"run.dir": folder, "data.eval_path": case.settings["data.eval_path"]})
    for command in (train, prepare):
        with pytest.raises(UserError, match=r"data\.eval_fraction cannot change"):
            command(config)
