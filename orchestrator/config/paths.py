"""This module makes a config's paths absolute, so that workers and resumes find the same files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.common.secrets import hide_secrets
from orchestrator.common.storage import is_hub_id, is_url
from orchestrator.config.ray_job import persistent_folder
from orchestrator.config.values import Values, brief
from strategies import UserError

S3_KEYS = ("run.dir", "checkpoint.dir", "checkpoint.load")
PATH_KEYS = (*S3_KEYS, "data.cache_dir", "strategy.offload_dir", "cluster.catalogue")
MODEL_KEYS = ("model.path", "model.tokenizer", "model.chat_template", "lora.load")
"""These hold a local path or a Hugging Face id."""


def absolute_paths(values: Values) -> Values:
    """Returns the keys that hold paths, with each local path made absolute."""
    paths: Values = {key: absolute(key, values[key]) for key in PATH_KEYS if values.get(key)}
    for key in filter(values.get, ("data.path", "data.eval_path")):
        given = [values[key]] if isinstance(values[key], str) else values[key]
        found = [_data_path(key, path) for path in given]
        paths[key] = found if len(found) > 1 else found[0]
    for key in filter(values.get, MODEL_KEYS):
        if key == "model.chat_template" and ("{{" in values[key] or "{%" in values[key]):
            raise UserError(f"{key} takes a file's name. Save the template in a file.")
        if is_url(values[key]):
            raise UserError(
                f"{key} must be a path or a Hugging Face id such as Qwen/Qwen3-8B, not the URL "
                f"{values[key]}. For a private model, set HF_TOKEN."
            )
        with _path_errors(key, values[key]):
            if Path(values[key]).expanduser().exists():
                paths[key] = absolute(key, values[key])
    return paths


def absolute(key: str, path: str) -> str:
    if path.startswith("s3://") and key in S3_KEYS:
        _check_s3_url(key, path)
        return path.rstrip("/")
    if is_url(path):
        kinds = "a path or an s3:// URL" if key in S3_KEYS else "a path on this machine"
        raise UserError(f"{key} must be {kinds}, not the URL {path}.")
    with _path_errors(key, path):
        base = persistent_folder() if key in S3_KEYS else Path()
        found = (base / Path(path).expanduser()).resolve()
        found.exists()  # This raises if the name is too long, or if a parent may not be entered.
    return str(found)


def _data_path(key: str, path: str) -> str:
    """Resolves a path, except a link that hides the extension, as links in the Hub's cache do."""
    if is_url(path):
        if path.startswith("s3://"):
            _check_s3_url(key, path)
        # A space is sent as %20 anyway, and in a message it would seem to end a token.
        address, mark, query = path.partition("?")
        return address + mark + query.replace(" ", "%20") if path.startswith("http") else path
    with _path_errors(key, path):
        if is_hub_id(path):
            return path
        given, target = Path(path).expanduser(), Path(absolute(key, path))
        if given.suffix and not target.suffix:
            return str(given.parent.resolve() / given.name)
    return str(target)


def _check_s3_url(key: str, url: str) -> None:
    if not url.removeprefix("s3://").partition("/")[0]:
        raise UserError(f"{key}={url} names no bucket. Write it as s3://BUCKET/FOLDER.")
    if hide_secrets(url) != url:
        raise UserError(
            f"{key}={url} has credentials in it, which an s3:// URL cannot carry. Leave them out, "
            "and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


@contextmanager
def _path_errors(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        if "home directory" in reason:
            reason = f"{brief(Path(path).parts[0])} is not the home folder of any user"
        raise UserError(f"Cannot use {key}={brief(path)}: {reason}. Check the path.") from None
