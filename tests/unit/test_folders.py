"""These tests cover which files of a folder, a pattern or an archive are data."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest

from orchestrator.data.files.locate import locate
from strategies import UserError
from tests.support.data import texts_of
from tests.support.formats import SAVED

CACHE = "0123456789abcdef01234567"
OUTPUTS = [
    *(f"runs/a/{n}" for n in ("run.json", "config.yaml", "metrics.jsonl", "samples.txt")),
    *("runs/a/checkpoints/step-00000002/checkpoint.json", "runs/a/model/merges.txt"),
    *("runs/starting/.lock", "runs/starting/plan.json"),
    *(f"runs/tokens/{CACHE}/{n}" for n in ("tokens", "about.json")),
    *(f"runs/tokens/{CACHE}-3.partial/progress.json", f"runs/tokens/digests/{'0' * 64}"),
    *("saved/step-00000004/checkpoint.json", "saved/step-00000004/__0_0.distcp"),
    *("base/config.json", "base/model.safetensors", "base/usage.txt"),
    *("out/checkpoint-5/trainer_state.json", "out/checkpoint-5/log.jsonl"),
    *("wandb/run-1/files/wandb-summary.json", "mlruns/0/1/artifacts/table.json"),
    *("board/events.out.tfevents.1.host", "board/scalars.csv", "env/pyvenv.cfg", "env/top.txt"),
]


@pytest.fixture
def folder(read):
    def make(*names):
        for name in names:
            read.save("{}", f"data/{name}")
        return str(read.folder / "data")

    return make


def found(path, **options):
    files = locate(path, **options)[0].files
    return sorted(file.name.partition("/data/")[2] for file in files)


@pytest.mark.parametrize("train", ["training.jsonl", "data/train-00000-of-00001.parquet", "a.csv"])
def test_held_out_files_are_left_for_evaluation(folder, train):
    held_out = [
        *("validation.jsonl", "test.jsonl", "testing.csv", "holdout.json", "held-out.jsonl.gz"),
        *("val_set.jsonl", "data/test_sft-00000-of-00001.parquet", "eval/0.jsonl", "TEST2.CSV"),
        *("myTestData.jsonl", "testset.tsv", "evaluation.jsonl", "wiki.valid.txt", "dev/a.txt"),
        "training_data_test.jsonl",
    ]
    others = [
        "latest.jsonl",
        "contest.tsv",
        "interval.csv",
        "devices.json",
        "test_run/b/trainSet.csv",
    ]
    others = others[: 4 if train == "a.csv" else 5]
    path = folder(train, *held_out, *others)
    assert found(path) == sorted([train, *others])
    assert found(path, for_eval=True) == locate(path)[0].ignored == sorted(held_out)


@pytest.mark.parametrize(
    ("wanted", "left_out"),
    [
        ("data.jsonl", "test.jsonl"),
        ("test-0.jsonl test-1.jsonl", ""),
        ("train_val.jsonl", "test.jsonl"),
        ("train.jsonl extra.jsonl", "test.jsonl all.jsonl data.jsonl"),
        ("notes.txt history.txt test-driven-design.md", "readme.md CHANGELOG.md requirements.txt"),
        ("a.jsonl book.txt", "notes.txt USAGE.md data_description.txt CHANGELOG metadata.json"),
        ("license_plates.csv run.json", "LICENSE.txt dataset_info.json tokenizer.json"),
        ("a.csv", "~$a.csv .~lock.a.csv# __MACOSX/._a.csv .ipynb_checkpoints/a-checkpoint.csv"),
        (
            "a.csv old.csv",
            "a_backup.csv a.bak.csv a.csv.bak a.csv~ a_old.csv backup/a.csv a(1).csv",
        ),
        ("part(1).csv part(2).csv hard_copy.txt", ""),
        ("a.jsonl b.jsonl.gz", "a.jsonl.gz"),
        ("train.jsonl", "train.csv train.txt how_i_made_this.txt"),
        ("latest.txt contest.txt", "test.txt"),
        ("data/train-00000-of-00001.parquet", "train.jsonl csv/train.csv"),
        ("en/a.csv fr/a.jsonl a.md a.txt", ""),
        ("train/all.jsonl train/extra.jsonl", "test/all.jsonl all.jsonl"),
        ("intro.md data.md training.md evaluation.md testing/unit.rst", "test.md"),
        ("training.md", "evaluation.md"),
        ("cooking.jsonl software_development.jsonl", "development.jsonl"),
        ("qa_training.jsonl", "qa_development.jsonl"),
        ("json-train.arrow", "cache-0123456789abcdef.arrow"),
    ],
)
def test_notes_and_copies_are_not_data(folder, wanted, left_out):
    assert found(folder(*wanted.split(), *left_out.split())) == sorted(wanted.split())


def test_a_copy_is_reported_and_one_that_may_be_other_data_is_refused(read, folder):
    path = folder("a.jsonl", "a - Copy.jsonl", "a copy 2.jsonl", "Copy of a.jsonl")
    Path(path, "latest.jsonl").symlink_to("a.jsonl")
    Path(path, "latest-run").symlink_to("gone")
    assert found(path) == ["a.jsonl"]
    assert locate(path)[0].warnings[0].startswith("Left out as a copy: latest.jsonl (of a.jsonl)")
    read.save("other", "data/a (1).jsonl")
    with pytest.raises(UserError, match=r"a \(1\)\.jsonl is named like a copy of a\.jsonl"):
        locate(path)


def test_the_run_says_what_it_assumed_about_a_folder(folder):
    assert locate(folder("a.jsonl", "unit_tests.jsonl", "book.txt"))[0].warnings == [
        "unit_tests.jsonl: named like held-out data, so not trained on",
        "book.txt: read as plain text, beside the files of rows",
    ]


def test_a_folder_of_several_held_out_splits_is_refused_for_training(folder):
    with pytest.raises(UserError, match="all named as held-out"):
        locate(folder("validation.jsonl", "test.jsonl"))


def test_a_name_or_a_pattern_reads_what_a_folder_leaves_out(folder):
    path = folder("train.jsonl", "train.jsonl.gz", "train.jsonl~", "test.jsonl", ".hidden.jsonl")
    assert found(f"{path}/.hidden.jsonl") == [".hidden.jsonl"]
    assert found(f"{path}/*") == ["test.jsonl", "train.jsonl"]
    assert "also reads test.jsonl, named like held-out" in locate(f"{path}/*")[0].warnings[-1]


def test_a_file_that_is_named_twice_is_reported_and_is_never_also_held_out(read):
    path = read.save([{"text": "a"}], "data/a.jsonl")
    (link := read.folder / "link.jsonl").symlink_to(path)
    for again in (path, str(link), str(read.folder / "data")):
        assert texts_of(read.at((path, again))) == ["a", "a"]
        first, second = locate((path, again))
        assert not first.warnings
        assert second.warnings[0].startswith("Named more than once")
    with pytest.raises(UserError, match="is in both"):
        read.at(path, eval_path=str(link))
    assert texts_of(read.at((path, path), weights=(1, 1))) == ["a", "a"]


def test_save_to_disk_folders_give_only_the_shards_that_they_list(read):
    shard = "data-00000-of-00001.arrow"
    for split in ("train", "test", "removed"):
        for name in (shard, "cache-1f2e3d4c5b6a7988.arrow", "data-00000-of-00002.arrow"):
            read.save(SAVED["a.arrow"]([{"text": f"{split} {name}"}]), f"data/{split}/{name}")
        read.save(json.dumps({"_data_files": [{"filename": shard}]}), f"data/{split}/state.json")
        read.save("{}", f"data/{split}/dataset_info.json")
    read.save(json.dumps({"splits": ["train", "test"]}), "data/dataset_dict.json")
    path = read.folder / "data"
    assert texts_of(read.at(str(path))) == [f"train {shard}"]
    assert texts_of(read.at(str(path / "test"))) == [f"test {shard}"]
    assert found(str(path), for_eval=True) == [f"test/{shard}"]
    (path / "train" / shard).unlink()
    with pytest.raises(UserError, match=f"lists train/{shard}, which is missing"):
        locate(str(path))


def test_what_runs_and_trackers_write_is_never_data(folder):
    data = ["a.jsonl", "more/b.txt", f"{CACHE}/c.json"]
    path = folder(*data, *OUTPUTS)
    archive = shutil.make_archive(f"{path}.too", "zip", Path(path).parent, "data")
    (store := fsspec.filesystem("memory")).put(path, f"/{CACHE}/data", recursive=True)
    for root in (path, f"memory://{CACHE}/data"):
        assert found(root) == found(f"{root}/**/*") == sorted(data)
        assert found(f"{root}/**/*.jsonl") == ["a.jsonl"]
        assert "runs/a/" in locate(root)[0].ignored
    store.rm(f"/{CACHE}", recursive=True)
    assert found(archive) == sorted(data)
    assert found(f"{path}/runs/a/samples.txt") == ["runs/a/samples.txt"]
    with pytest.raises(UserError, match="It leaves out a/, starting/"):
        locate(f"{path}/runs/**/*.json")


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_in_the_data_folder_does_not_change_the_data(folder, version):
    data = ["a.jsonl", "inputs/b.txt", "logs/c.txt"]
    written = ("run.json", "config.yaml", "metrics.jsonl", "plan.json", "model/config.json")
    written += ("checkpoints/step-00000001/checkpoint.json", f"tokens/{CACHE}/about.json")
    written += ("inputs/data.path-0123abcd/000000-a.jsonl",)
    assert found(folder(".lock", *data), version=version) == data
    path = folder(*written, *(f"runs/a/{name}" for name in written))
    assert found(path, version=version) == data
    assert found(f"{path}/**/*.jsonl", version=version) == data[:1]


def test_a_run_of_an_earlier_version_keeps_its_files(folder):
    names = ["a.jsonl", "a.jsonl.gz", "notes.txt", "test.jsonl", "training.jsonl"]
    assert found(folder(*names, "b.jsonlines", "README.md"), version=2) == names


def test_a_title_that_begins_like_a_note_is_data(folder):
    books = ["License to Kill.txt", "Requirements engineering.md"]
    assert found(folder(*books, "README first.txt", "requirements-dev.txt")) == books


def test_a_state_json_that_datasets_did_not_write_is_reported(folder):
    path = folder("city.json", "state.json", "saved/state.json", "saved/dataset_info.json")
    assert locate(path)[0].ignored == ["state.json"]
