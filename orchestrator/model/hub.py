"""This module downloads a model's files from the Hugging Face Hub, or from a mirror of it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

from strategies import UserError

PARALLEL_DOWNLOADS = 8


def fetch(key: str, path: str, files: list[str], revision: str | None) -> Path:
    """Returns `path` if it is a folder, and otherwise a folder with these files of that Hub id.

    `files` has names or patterns. The name of a downloaded folder is the hash of its commit.
    """
    if Path(path).exists():
        return Path(path)
    if path.startswith(("/", ".", "~")):
        raise UserError(f"The folder {path} does not exist. Put it back, or correct {key}.")
    try:
        with disable_progress_bars():
            return _download(path, files, revision)
    except GatedRepoError:
        problem = "is gated. Accept its terms on its page, and set HF_TOKEN."
    except RevisionNotFoundError:
        problem = f"has no revision {revision}. Check model.revision."
    except RemoteEntryNotFoundError as error:
        problem = f"has no {Path(error.response.url.path).name}. Check {key}."
    except Exception as error:  # This covers the errors of the Hub and of its HTTP client.
        problem = (
            f"is not a folder, and fetching it from the Hub failed ({type(error).__name__}). "
            f"Check {key} and the network; for a private or gated model, set HF_TOKEN."
        )
    raise UserError(f"{path} {problem}")


def _download(repo: str, files: list[str], revision: str | None) -> Path:
    """Downloads each file separately, as `from_pretrained` does.

    `snapshot_download` lists the files of a commit, and some mirrors list only those of a branch.
    """
    if any("*" in name for name in files):
        try:
            listed = list_repo_files(repo, revision=revision)
        except Exception:  # Without the Hub, an earlier download is used.
            with suppress(LocalEntryNotFoundError):
                cached = partial(snapshot_download, local_files_only=True)
                return Path(cached(repo, revision=revision, allow_patterns=files))
            raise
        files = list(filter_repo_objects(listed, allow_patterns=files)) or ["config.json"]
    first = Path(hf_hub_download(repo, files[0], revision=revision))
    folder = first.parents[files[0].count("/")]
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as threads:
        list(threads.map(partial(hf_hub_download, repo, revision=folder.name), files[1:]))
    return folder
