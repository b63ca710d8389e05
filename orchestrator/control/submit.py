"""`submit`: the same overrides on a cluster, with our code and the user's small files."""

import glob
import importlib.metadata
import importlib.util
import json
import re
import shlex
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import strategies
from orchestrator.cluster.jobs import JobsServer
from orchestrator.config import job
from orchestrator.config.places import is_url
from orchestrator.config.schema import Config
from orchestrator.config.values import CONF, to_values
from orchestrator.config.words import in_bytes
from orchestrator.data import corpus
from orchestrator.record.display import Display
from orchestrator.record.folder import new_name
from strategies import UserError

MOST_BYTES = 100 * 2**20
"""Of the user's files. Ray passes them through its head."""
STOP_SECONDS = 120
FILE_KEYS = ("data.path", "data.eval_path", "model.path", "model.tokenizer", "cluster.catalogue")
FOLDER_KEYS = ("run.dir", "checkpoint.dir", "checkpoint.load", "data.cache_dir")
PIP_PATIENCE = {"setup_timeout_seconds": 3600}
"""Ray's own ten minutes are few for a CUDA build of torch."""
CLUTTER = shutil.ignore_patterns(".*", "__pycache__")


def submit(
    config: Config, overrides: Sequence[str], config_dir: str | None, config_name: str | None
) -> int:
    """Returns the job's exit status, or 0 if it is left running."""
    display, wanted = Display(), config.submit
    with tempfile.TemporaryDirectory() as folder:
        package = _Package(Path(folder), display)
        words = package.arguments(config, overrides, config_dir, config_name)
        server = JobsServer(wanted.address)
        run_dir = config.run.dir or str(Path("runs", new_name()).resolve())
        name = f"orchestrator-{uuid.uuid4().hex[:8]}"
        variables = {job.STOP_SECONDS: str(STOP_SECONDS)}
        variables |= {
            k: v if isinstance(v, str) else json.dumps(v) for k, v in (wanted.env or {}).items()
        }
        pip = {"pip": _packages(config), "config": PIP_PATIENCE} if wanted.pip else {}
        entrypoint = shlex.join(["python", "-m", "orchestrator", *words, f"run.dir={run_dir}"])
        server.submit(
            name, f"exec {entrypoint}", {"working_dir": folder, "env_vars": variables, **pip}
        )
    where = f"--address {shlex.quote(server.address)} {name}"
    display.say(f"{name}, with run.dir={run_dir} on the cluster", "Job")
    try:
        if wanted.wait:
            return _status(server.follow(name, display.relay), display)
    except KeyboardInterrupt:
        display.say("")
    display.say(
        f"Follow it: ray job logs --follow {where}\nSave and stop: ray job stop {where}", "Running"
    )
    return 0


def _status(info: Any, display: Display) -> int:
    if info.status == "STOPPED":
        return 128 + signal.SIGTERM
    if info.status == "SUCCEEDED":
        return 0
    if info.driver_exit_code is None:
        display.say(info.message or "Ray gives no reason.", "Failed")
    elif "ModuleNotFoundError" in (info.message or ""):
        display.say("The cluster lacks a package. submit.pip=dependencies installs ours.", "Failed")
    return 2 if info.driver_exit_code == 2 else 1


def _packages(config: Config) -> list[str]:
    wanted = config.submit.pip or ()
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if "dependencies" not in names:
        return names
    extras = {
        "s3": "s3://" in str(to_values(config)),
        "lora": config.lora.rank,
        "wandb": config.log.wandb,
        "fp8": config.train.precision == "fp8",
    }
    endings = tuple(f"extra == '{name}'" for name, is_used in extras.items() if is_used)
    ours = importlib.metadata.requires("orchestrator") or []
    needed = [line for line in ours if "extra ==" not in line and not line.startswith("ray")]
    needed += [line.partition(";")[0] for line in ours if line.endswith(endings)]
    return [*needed, *(name for name in names if name != "dependencies")]


class _Package:
    """The job's working folder."""

    def __init__(self, folder: Path, display: Display) -> None:
        self._folder, self._display, self._room = folder, display, MOST_BYTES
        for source in (Path(strategies.__file__).parent, Path(__file__).parents[1]):
            shutil.copytree(source, folder / source.name, ignore=CLUTTER)
        shutil.copytree(CONF, folder / "orchestrator/conf", dirs_exist_ok=True)

    def arguments(
        self,
        config: Config,
        overrides: Sequence[str],
        config_dir: str | None,
        config_name: str | None,
    ) -> list[str]:
        """Later overrides win, so those of the files come last."""
        values = to_values(config)
        own = ("submit", "run.dir", *FILE_KEYS, *FOLDER_KEYS)
        words = [word for word in overrides if not word.lstrip("+").startswith(own)]
        words += [f"{key}={values[key]}" for key in FOLDER_KEYS[1:] if values[key]]
        for key in filter(values.get, FILE_KEYS):
            paths = [values[key]] if isinstance(values[key], str) else values[key]
            shipped = [self._with(path, f"{key}/{n}") for n, path in enumerate(paths)]
            words.append(
                f"{key}={json.dumps(shipped, ensure_ascii=False) if paths[1:] else shipped[0]}"
            )
            if key == "data.path" and not set(shipped) & set(paths):
                corpus.look_over(replace(config.data, eval_path=None))
        for path in filter(None, (config.model.factory, config.train.loss)):
            self._with_module(re.split("[.:]", path)[0])
        words += (
            ["--config-dir", self._with(str(Path(config_dir).resolve()), "presets")]
            if config_dir
            else []
        )
        return words + (["--config-name", config_name] if config_name else [])

    def _with(self, path: str, name: str) -> str:
        """The path as the job is to name it."""
        if is_url(path) or not Path(path).is_absolute():
            return path
        parts = Path(path).parts
        plain = (
            len(parts)
            if Path(path).exists()
            else next((n for n, p in enumerate(parts) if glob.has_magic(p)), len(parts))
        )
        root, pattern = Path(*parts[: plain - 1]), str(Path(*parts[plain - 1 :]))
        matches = [Path(path)] if plain == len(parts) else sorted(root.glob(pattern))
        if self._copy(matches, root, self._folder / "files" / name):
            return f"files/{name}/{pattern}"
        self._display.say(
            f"{path} is not here, or is past the {in_bytes(MOST_BYTES)} that a job takes along. "
            "The cluster must have it.",
            "Files",
        )
        return path

    def _with_module(self, name: str) -> None:
        """Unless it is an installed one, which the cluster is to have too."""
        if not (spec := importlib.util.find_spec(name)):
            return
        source = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
        is_installed = any(source.is_relative_to(p) for p in (sys.prefix, sys.base_prefix))
        if not is_installed and not self._copy([source], source.parent, self._folder):
            raise UserError(
                f"The module {name} is past {in_bytes(MOST_BYTES)}. Install it with submit.pip."
            )

    def _copy(self, matches: list[Path], root: Path, target: Path) -> bool:
        found = (file for match in matches for file in (match, *match.rglob("*")) if file.is_file())
        files = [f for f in found if not any(CLUTTER("", list(f.relative_to(root).parts[1:])))]
        if not files or (size := sum(file.stat().st_size for file in files)) > self._room:
            return False
        self._room -= size
        for file in files:
            (copy := target / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return True
