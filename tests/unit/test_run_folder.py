"""These tests cover who may write to a run's folders, and what a run removes from them."""

import errno
import fcntl
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from orchestrator import RunFailed, UserError
from orchestrator.common import lock
from orchestrator.common.scratch import scratch_folder
from orchestrator.config.values import build
from orchestrator.record.folder import RunFolder
from orchestrator.record.location import check_new_checkpoint_dir
from orchestrator.state.checkpoint_dir import LocalCheckpointDir
from orchestrator.state.manifest import TrainState, read_train_state
from tests.support.cli import user_folder  # noqa: F401
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual

pytestmark = pytest.mark.usefixtures("user_folder")
RELEASED = Path(__file__).parents[1] / "released"
ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}


def names(folder):
    return sorted(file.name for file in Path(folder).iterdir())


def write(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


@pytest.fixture(params=["flock", errno.ENOSYS, errno.ENOLCK], ids=["flock", "Lustre", "NFS"])
def any_file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", unsupported)
        monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.1)


@pytest.mark.usefixtures("any_file_system")
def test_a_second_run_is_refused_the_run_dir_and_the_checkpoint_dir_of_a_live_one():
    with RunFolder.open("a") as first, first.holding("shared"):
        with pytest.raises(UserError, match=r"still going.*another run\.dir"), RunFolder.open("a"):
            pass
        refused = pytest.raises(UserError, match=r"still going.*another checkpoint\.dir")
        with RunFolder.open("b") as second, refused, second.holding("shared"):
            pass
        with first.replacing("model") as staging_dir:
            write(staging_dir / "config.json")
        assert names("a/model") == ["config.json"]
    with RunFolder.open("b") as second, second.holding("shared"):
        assert names(".") == ["b", "conf", "shared"]
    assert names(".") == ["conf"]


@pytest.mark.parametrize("lease", ["", '{"driver": "d", "place": "other 1", "time": 0}'])
def test_the_lease_of_a_dead_driver_expires(lease, monkeypatch):
    monkeypatch.setattr(lock.FolderLock, "_flock", lambda _: None)
    monkeypatch.setattr(lock, "LEASE_RENEWAL_SECONDS", 0.01)
    Path("conf/.lease").write_text(lease)
    with lock.FolderLock(Path("conf")):
        assert str(os.getpid()) in Path("conf/.lease").read_text()


def test_a_run_that_never_begins_removes_only_what_it_made():
    Path("empty").mkdir()
    with RunFolder.open("runs/new") as folder, folder.holding("empty"):
        write("runs/new/slurm.out", "runs/new/tokens/abc/tokens")
        with folder.replacing("inputs/data.path-0") as staging_dir:
            write(staging_dir / "rows.jsonl")
    assert (names("runs/new"), names("empty")) == (["slurm.out", "tokens"], [])


@pytest.mark.parametrize("name", ["report.html", "plan.json", "model/notes", "checkpoints/a"])
def test_a_new_run_overwrites_no_file(name):
    write(f"mine/{name}")
    with pytest.raises(UserError, match="would be overwritten"), RunFolder.open("mine"):
        pass
    assert Path("mine", name).read_text() == "mine" and len(names("mine")) == 1


@pytest.mark.parametrize(
    ("run_dir", "message"),
    [
        ("run/checkpoints/step-00000002", r"folder of a checkpoint.*dir=\S+run\..*checkpoint.load"),
        ("run/checkpoints/step-00000002/x", "is inside the checkpoint"),
        ("run/checkpoints", r"is inside the run .*set run\.dir=\S+/run\.$"),
        ("run/model", r"folder of a model.*set model\.path="),
        ("run/tokens/one", "is inside the run"),
        ("base", r"folder of a model.*set model\.path="),
        ("saves", r"holds checkpoints, but it is not a run.*checkpoint\.load="),
        ("rows.jsonl", "Cannot write to"),
    ],
)
def test_a_new_run_inside_something_else_is_refused(run_dir, message):
    shutil.copytree(RELEASED / "second", ".", dirs_exist_ok=True)
    shutil.copytree("run/checkpoints", "saves")
    before = sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=message), RunFolder.open(run_dir):
        pass
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("run_dir", ["run/stage2", "base/tuned"])
def test_a_new_run_may_be_in_the_users_own_subfolder_of_a_run_or_a_model(run_dir):
    shutil.copytree(RELEASED / "second", ".", dirs_exist_ok=True)
    with RunFolder.open(run_dir) as folder:
        assert folder.path == Path(run_dir).resolve() and not folder.saved_config


def test_a_link_to_a_disk_that_is_not_mounted_is_named():
    with RunFolder.open("new") as folder:
        Path("new/checkpoints").symlink_to("../scratch")
        with pytest.raises(UserError, match=r"link to \.\./scratch, which"), folder.holding(None):
            pass


def test_the_working_directory_may_be_a_model(monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "second/base", "base"))
    with RunFolder.open(None) as folder:
        assert folder.path.parent == Path("runs").resolve()


@pytest.mark.parametrize(
    ("path", "data", "message"),
    [
        ("data/saves", "data", "would be read as data"),
        ("data/saves", "data/**/*.json", "would be read as data"),
        ("new/model", "data", "which the run uses for other files"),
        ("run/checkpoints", "data", "is inside the run"),
        ("base", "data", "folder of a model"),
        ("data/saves", "data/*.jsonl", None),
        ("data2", "data", None),
        ("new", "", None),
        ("", "rows.jsonl", None),
    ],
)
def test_a_checkpoint_dir_may_not_overlap_other_files(tmp_path, path, data, message):
    shutil.copytree(RELEASED / "second", ".", dirs_exist_ok=True)
    config = build({"checkpoint.dir": str(tmp_path / path), "data.path": str(tmp_path / data)})
    with pytest.raises(UserError, match=message) if message else ExitStack():
        check_new_checkpoint_dir(config, tmp_path / "new")


def save(checkpoint_dir, step):
    staging_dir = checkpoint_dir.staging_dir(step, "a")
    write(staging_dir / ".metadata", staging_dir / "__0_0.distcp")
    return checkpoint_dir.commit(staging_dir, TrainState(step))


def test_only_the_runs_own_files_go_with_an_old_checkpoint():
    checkpoint_dir = LocalCheckpointDir(saves := Path("saves"), "run", keep=1)
    first = save(checkpoint_dir, 1)
    for name in ("step-best", "step-1", "step-00000001.bak"):
        shutil.copytree(first, saves / name)
    write(first / "scores.txt", saves / "notes.txt")
    second = save(checkpoint_dir, 2)
    second.symlink_to(second.rename("other_disk").resolve())
    save(checkpoint_dir, 3)
    last = save(checkpoint_dir, 4)
    assert checkpoint_dir.list_complete() == [second, last] and names(first) == ["scores.txt"]
    for kept in ("other_disk", "saves/step-best", "saves/step-1", "saves/step-00000001.bak"):
        assert names(kept) == [".metadata", "__0_0.distcp", "checkpoint.json"]
    assert len(names(saves)) == 7

    save(LocalCheckpointDir(saves, "another run", keep=1), 5)
    assert last.exists()


def test_a_folder_with_the_name_of_a_later_checkpoint_is_refused():
    checkpoint_dir = LocalCheckpointDir(Path("saves"), "run", keep=1)
    first = save(checkpoint_dir, 1)
    write("saves/step-00000009/notes.txt")
    with pytest.raises(UserError, match="step-00000009 is not a checkpoint"):
        checkpoint_dir.check_names_are_free()
    shutil.copytree(first, "saves/step-00000009", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"holds step 1\. Rename it"):
        checkpoint_dir.latest()


def test_an_old_checkpoint_may_lack_newer_fields_but_not_its_own():
    checkpoint = shutil.copytree(RELEASED / "first/run/checkpoints/step-00000002", Path("step"))
    assert read_train_state(checkpoint) == TrainState(2, 2, 1.0, 2, 0, callbacks={})
    manifest = checkpoint / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace("updates", "updXtes"))
    with pytest.raises(UserError, match="is damaged"):
        read_train_state(checkpoint)


@pytest.mark.parametrize("is_link", [False, True])
def test_an_export_leaves_no_weights_of_an_earlier_one(is_link):
    def shards(count):
        numbered = (f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count))
        return {*numbered, "model.safetensors.index.json"}

    mine = "README.md", "model-q4.safetensors", "onnx"
    write("run/.draft/notes")
    folder = RunFolder(Path("run"))
    write("disk/README.md", "disk/model-q4.safetensors", "disk/onnx/model.safetensors")
    if is_link:
        Path("run/model").symlink_to(Path("disk").resolve())
    else:
        Path("disk").rename("run/model")
    for files in ({"model.safetensors"}, shards(3), shards(2), {"model.safetensors"}):
        with folder.replacing("model") as staging_dir:
            write(*(staging_dir / name for name in files))
        assert names("run/model") == sorted({*files, *mine})
    assert names("run") == [".draft", "model"] and names("run/.draft") == ["notes"]


def begun_run(stack, path):
    run = FakeRun(path, virtual(1), {"checkpoint.every_steps": 2}, steps=6)
    run.folder = stack.enter_context(RunFolder.open(str(path)))
    stack.enter_context(run.folder.holding(None))
    run.new_controller()
    return run


@pytest.mark.usefixtures("any_file_system")
@pytest.mark.parametrize("accident", ["mv", "rm -rf", "rm config.yaml"])
def test_a_run_whose_folder_vanishes_makes_and_locks_it_again(tmp_path, accident):
    path = tmp_path / "run"
    accidents = {
        "mv": lambda: path.rename("moved"),
        "rm -rf": lambda: shutil.rmtree(path),
        "rm config.yaml": (path / "config.yaml").unlink,
    }
    with ExitStack() as stack:
        run = begun_run(stack, path)
        run.cluster.before_step(3, accidents[accident])
        assert run.run().saved_step == 6
        with pytest.raises(UserError, match="still going"), RunFolder.open("run"):
            pass
    assert run.saved_steps == [4, 6] and RunFolder(path).run_id == run.folder.run_id
    assert [line["step"] for line in run.folder.lines("metrics.jsonl")][-4:] == [3, 4, 5, 6]
    assert run.display.text.count("so it is made again as run.") == 1
    assert accident != "mv" or Path("moved/checkpoints/step-00000002/checkpoint.json").exists()


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_moved_run_leaves_a_new_run_at_its_old_place_alone(tmp_path, has_ended):
    def move_and_start_another():
        Path("run").rename("moved")
        other.enter_context(RunFolder.open("run")).begin(build({"train.seed": 7}))
        if has_ended:
            other.close()

    with ExitStack() as stack, ExitStack() as other:
        run = begun_run(stack, tmp_path / "run")
        run.cluster.before_step(3, move_and_start_another)
        with pytest.raises(RunFailed, match="Another driver has taken"):
            run.run()
    assert RunFolder(Path("run")).saved_config.train.seed == 7
    assert not run.saved_steps and not Path("run/metrics.jsonl").exists()


HOLD_SCRATCH = """
import time
from pathlib import Path
from orchestrator.common.scratch import scratch_folder
from orchestrator.common.signals import exiting_cleanly

with exiting_cleanly(), scratch_folder(Path("runs"), "autotune") as folder:
    print(folder, flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_hidden_folder_goes_with_its_process_or_at_the_next_command(number):
    write("runs/.autotune-notes/.lock", "runs/.autotune-notes/a", "runs/.autotune-12345678/a")
    mine, command = names("runs"), ["env", "--default-signal", sys.executable, "-c", HOLD_SCRATCH]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | ROOT) as it:
        folder = Path(it.stdout.readline().strip())
        with scratch_folder(Path("runs"), "autotune"):
            assert folder.is_dir()
        it.send_signal(number)
    assert (it.returncode, folder.exists()) in ((128 + number, False), (-signal.SIGKILL, True))
    with scratch_folder(Path("runs"), "autotune"):
        pass
    assert names("runs") == mine


IN_A_TERMINAL = """
import os, sys, time
from pathlib import Path
from orchestrator.record.display import Display
from tests.support.fake_cluster import FakeRun
from tests.support.planning import virtual

os.login_tty(int(sys.argv[1]))
run = FakeRun(Path("run").resolve(), virtual(1))
run.display = Display()
run.new_controller()

def wait_for_the_hangup():
    print("ready", flush=True)
    while os.isatty(1):
        time.sleep(0.01)
    time.sleep(0.1)

run.cluster.before_step(3, wait_for_the_hangup)
with run.stop.listening():
    sys.exit(run.run().saved_step)
"""


@pytest.mark.parametrize(("prefix", "saved_step"), [([], 4), (["nohup"], 10)])
def test_closing_the_terminal_saves_and_stops_except_under_nohup(prefix, saved_step):
    terminal, device = pty.openpty()
    command = ["env", "--default-signal", *prefix, sys.executable, "-c", IN_A_TERMINAL, str(device)]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "pass_fds": [device]}
    with subprocess.Popen(command, env=os.environ | ROOT | {"TERM": "xterm"}, **options) as process:
        os.close(device)
        shown = b""
        while b"ready" not in shown:
            shown += os.read(terminal, 4096)
        os.close(terminal)
    assert b"\x1b[?25l" in shown, "the progress bar was not running"
    assert (process.returncode, names("run/checkpoints")) == (
        saved_step,
        [f"step-{saved_step:08d}"],
    )
