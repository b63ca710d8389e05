"""A run keeps a copy of those inputs that may not outlive its cluster.

They are a job's uploaded files, and any local ones of a run that lives in an object store.
"""

import glob
import shutil
import zlib
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from fsspec.implementations.local import LocalFileSystem

from orchestrator.config.places import is_url, outside_its_package
from orchestrator.config.schema import Config
from orchestrator.config.values import Values, changed, to_values
from orchestrator.data.locate import DataFile, locate
from orchestrator.record.folder import INPUTS, RunFolder

MOST_BYTES = 2**30
"""Of one path. Of a larger model, all but the weights is kept."""
DATA_KEYS, MODEL_KEYS = ("data.path", "data.eval_path"), ("model.path", "model.tokenizer")


def keep(config: Config, folder: RunFolder) -> list[str]:
    """Returns the paths that are too large."""
    too_large = []
    for key, _, path in _local_paths(config):
        copy = _copy_of(path, key, folder)
        is_at_risk = folder.mirror or outside_its_package(path) != path
        if not is_at_risk or key in folder.stand_ins or _is_kept(copy, folder):
            continue
        files, is_all = _data_files(path, key) if key in DATA_KEYS else _model_files(path)
        too_large += [path] * (not is_all and (key in DATA_KEYS or bool(config.lora.rank)))
        with (
            folder.replacing(str(copy.relative_to(folder.path)))
            if files
            else nullcontext(copy) as draft
        ):
            for name, file in files.items():
                with file.open() as original, (draft / name).open("wb") as target:
                    shutil.copyfileobj(original, target)
    return too_large


def _copy_of(path: str, key: str, folder: RunFolder) -> Path:
    """Named after the path, as a run may be given other held-out data."""
    return folder.path / INPUTS / f"{key}-{zlib.crc32(outside_its_package(path).encode()):08x}"


def _is_kept(copy: Path, folder: RunFolder) -> bool:
    """A run is sent to its store after its inputs, but those of a resume may be there in part."""
    is_first = bool(folder.saved_config and "eval_path" not in copy.name)
    return copy.exists() or (is_first and (folder.home / INPUTS / copy.name).exists())


def _data_files(path: str, key: str) -> tuple[dict[str, DataFile], bool]:
    """By their names in the copy, which keep their order; and whether they are all."""
    files = locate(path, held_out=key == "data.eval_path")[0].files
    if sum(file.size for file in files) > MOST_BYTES:
        return {}, False
    return {f"{n:06d}-{PurePosixPath(file.name).name}": file for n, file in enumerate(files)}, True


def _model_files(path: str) -> tuple[dict[str, DataFile], bool]:
    store = LocalFileSystem()
    found = (file for file in Path(path).glob("[!.]*") if file.is_file())
    files = {f.name: DataFile(f.name, store, store.info(str(f.resolve()))) for f in found}
    if sum(file.size for file in files.values()) <= MOST_BYTES:
        return files, True
    small = {name: file for name, file in files.items() if file.size < MOST_BYTES / 16}
    return {name: file for name, file in small.items() if "safetensors" not in name}, False


def with_stand_ins(config: Config, folder: RunFolder) -> Config:
    """The run's own copies take the place of what is gone."""
    gone = [entry for entry in _local_paths(config) if not _is_there(entry[2])]
    if not gone or not folder.saved_config:
        return config
    if folder.mirror:
        folder.mirror.fetch(INPUTS)
    values, found = to_values(config), Values()
    for key, number, path in gone:
        if not (copy := _copy_of(path, key, folder)).is_dir():
            continue
        needs_weights = key == "model.path" and (config.lora.rank or not folder.last_checkpoint())
        if needs_weights and folder.facts.get("pretrained") and not any(copy.glob("*.safetensors")):
            continue
        paths = _as_list(found.get(key, values[key]))
        paths[number] = f"{glob.escape(str(copy))}/*" if key in DATA_KEYS else str(copy)
        found[key], folder.stand_ins[key] = paths if paths[1:] else paths[0], values[key]
    return changed(config, found)


def _local_paths(config: Config) -> list[tuple[str, int, str]]:
    values = to_values(config)
    return [
        (key, number, path)
        for key in (*DATA_KEYS, *MODEL_KEYS)
        for number, path in enumerate(_as_list(values[key]))
        if not is_url(path) and Path(path).is_absolute()
    ]


def _as_list(paths: str | tuple[str, ...] | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths or ())


def _is_there(path: str) -> bool:
    return Path(path).exists() or bool(glob.glob(path, recursive=True))  # noqa: PTH207
