"""The passwords and tokens of URLs are hidden, and nothing else is."""

import shlex
import traceback

import pytest

from orchestrator import UserError, load_config
from orchestrator.cli.main import main
from orchestrator.common.secrets import hide_secrets, without_secrets
from orchestrator.config.resume import unsaved_overrides


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("http://me:PW@host/d.txt?token=T", "http://***@host/d.txt?token=***"),
        ("https://TOKEN@host/a@b.txt", "https://***@host/a@b.txt"),
        ("https://me@x.org:p@w#1@host:81/a", "https://***@host:81/a"),
        ("s3://KEY:ab/cd+e@bucket/a", "s3://***@bucket/a"),
        ("ftp://me:two words@host/a", "ftp://***@host/a"),
        ("submit.address=me:PW@host:8265", "submit.address=***@host:8265"),
        ("/home/http:/me:PW@host/a?k=T is missing", "/home/http:/***@host/a?k=*** is missing"),
        (
            "https://h/a?X-Amz-Signature=f0&download=true",
            "https://h/a?X-Amz-Signature=***&download=true",
        ),
        ("https://h/my file.txt?VE9LRU4=", "https://h/my file.txt?***"),
        ("https://h/a#access_token=T", "https://h/a#access_token=***"),
        (
            "http://h/a?t=T: 401, 'http://h/b?sig=S'.",
            "http://h/a?t=***: 401, 'http://h/b?sig=***'.",
        ),
        ("[http://h/a?raw=1,http://h/b?t=T]", "[http://h/a?raw=***]"),
    ],
)
def test_a_secret_is_hidden(text, hidden):
    assert hide_secrets(text) == hidden == hide_secrets(hidden)


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/org/name@v1/part-?.parquet",
        "s3://bucket/day-?/lang=en/*.jsonl",
        "https://huggingface.co/datasets/a/b/resolve/main/a.parquet?download=true",
        "https://drive.google.com/uc?export=download&id=1AbC-d_E&confirm=t",
        "https://docs.google.com/spreadsheets/d/1AbC/gviz/tq?tqx=out:csv&sheet=Rows",
        "https://host/get?file=a.jsonl&lang=en&page=2&accessType=DOWNLOAD",
        "abfs://container@account/a.txt",
        "Cannot use http://[::1]:8265/a: ask me@example.org. Is it up?",
        "/data/what?x=1.txt",
    ],
)
def test_other_text_is_left_alone(text):
    assert hide_secrets(text) == text


def test_a_url_is_the_same_under_a_new_secret_but_not_with_another_file_or_version():
    saved = without_secrets("http://***@h/a?version=1&sig=***")
    assert saved == without_secrets("http://h/a?token=new&version=1") == "http://h/a?version=1"
    assert saved != without_secrets("http://h/b?version=1&sig=S")
    assert saved != without_secrets("http://h/a?version=2&sig=S")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("checkpoint.load=https://me:HUSH@host/step-1?sig=HUSH", 2),
        ("run.dir=s3://KEY:HUSH/HUSH@bucket/run", 2),
        ("model.path=https://me:HUSH@host/model", 2),
        ("cluster.address=me:HUSH@127.0.0.1:9", 2),
        ("cluster.address=127.0.0.1:9?token=HUSH", 2),
        ("data.pth=http://host/a?token=HUSH", 2),
        ("train.steps=${oc.env:URL}", 2),
        ("data.path=${oc.env:URL} submit.pip=[git+https://HUSH@host/a] --cfg job", 0),
    ],
)
def test_no_key_prints_a_secret(arguments, status, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("URL", "http://me:HUSH@host/a?token=HUSH")
    assert main(arguments.split()) == status
    assert "HUSH" not in (output := "".join(capsys.readouterr())) and output


def test_a_wrong_option_and_a_traceback_in_python_show_no_secret(capsys):
    url = "https://me:HUSH@host/a?token=HUSH"
    assert main([f"--data={url}"]) == 2
    with pytest.raises(SystemExit):
        main(["--cfg", url])
    with pytest.raises(UserError) as raised:
        load_config([f"checkpoint.load={url}"])
    for text in (capsys.readouterr().err, "".join(traceback.format_exception(raised.value))):
        assert "https://***@host/a?token=***" in text and "HUSH" not in text


def test_the_command_to_resume_names_each_url_that_has_a_secret():
    assert not unsaved_overrides(load_config(["data.path=[http://h/a?id=3,/b]"]))
    config = load_config(["data.path=[http://h/a?t=HUSH,/b]", "data.eval_path=http://HUSH@h/c"])
    shown = hide_secrets(shlex.join(unsaved_overrides(config)))
    assert "HUSH" not in shown
    assert load_config(shlex.split(shown.replace("***", "HUSH"))).data == config.data
