"""This module handles local and remote paths, and holds the one policy for retrying storage.

botocore repeats each request a few times. During training, `RetryPolicy` also repeats a whole
operation until an outage ends. At the start of a command, `storage_errors` reports a failure at
once instead, because its likely cause is a wrong bucket name or wrong credentials.
"""

import errno
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, TypeVar, cast

from orchestrator.common.progress import advance
from strategies import UserError

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 10.0
NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp")
S3_OPTIONS = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_SESSION_TOKEN": "token",
    "AWS_ENDPOINT_URL": "endpoint_url",
}
S3_SETTINGS = {
    "use_listings_cache": False,
    "fixed_upload_size": True,  # Cloudflare R2 rejects multipart uploads with uneven parts.
    "config_kwargs": {
        "connect_timeout": 5,
        "retries": {"mode": "standard", "total_max_attempts": 3},
    },
}
DATA_FILE_NAME = re.compile(
    r".*[.](txt|text|md|rst|jsonl?|ndjson|[ct]sv|parquet|pq|arrow|feather|gz|bz2|xz|zstd?|zip)",
    re.IGNORECASE,
)
T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    is_remote: bool = False  # Only remote operations are retried. A local error is raised at once.
    timeout_s: float | None = 0  # An outage may last this long. None means no limit.

    def call(
        self,
        operation: Callable[[], T],
        sleep: Callable[[float], Any] = time.sleep,
        on_error: Callable[[Exception], None] = lambda _: None,
    ) -> T:
        """Returns the result of `operation`, retrying with exponential backoff during an outage.

        The operation must be safe to repeat. `on_error` receives the error of each failed attempt.
        Raises `OSError` after the timeout, or as soon as `sleep` returns True to cancel the wait.
        """
        deadline = time.monotonic() + (inf if self.timeout_s is None else self.timeout_s)
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            try:
                return operation()
            except Exception as error:
                if not (self.is_remote and _is_transient(error)):
                    raise
                on_error(error)
                advance()  # An outage has its own time limit, so a rank in one is not stuck.
                if time.monotonic() > deadline or sleep(backoff):
                    raise OSError(errno.EIO, f"the store cannot be used ({error})") from None
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)


def _is_transient(error: Exception) -> bool:
    if type(error).__module__.partition(".")[0] in NETWORK_LIBRARIES:
        return True
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError)


@contextmanager
def storage_errors(path: object) -> Iterator[None]:
    """Turns any failure in the block into a `UserError`, without retrying, if `path` is a URL."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not is_url(str(path)):
            raise
        remedy = "Check the bucket's name, the AWS_ credentials and AWS_ENDPOINT_URL."
        raise UserError(f"Cannot use {path}: {str(error).rstrip('.')}. {remedy}") from None


def is_url(path: str) -> bool:
    return "://" in path


def is_hub_id(path: str) -> bool:
    """Returns whether `path` is OWNER/NAME[/SUBPATH] on the Hub, and not a local data file."""
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(/.*)?", path)
    return bool(match and not Path(match[1]).exists() and not DATA_FILE_NAME.fullmatch(match[2]))


def as_path(path: str) -> Path:
    """Returns a `Path`, or for a URL a `UPath`, which has all the `Path` methods that we call."""
    if not is_url(path):
        return Path(path)
    try:
        import s3fs  # noqa: F401
        from upath import UPath
    except ImportError:
        raise UserError(f"{path} needs two packages: pip install s3fs universal-pathlib") from None

    # The driver's credentials and region are pickled with the path, so workers need not have any.
    from_environment = {S3_OPTIONS[var]: os.environ[var] for var in S3_OPTIONS if os.getenv(var)}
    options: dict[str, Any] = from_environment | S3_SETTINGS
    if region := os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION"):
        options["client_kwargs"] = {"region_name": region}
    return cast(Path, UPath(path, **options))


def read_whole(path: Any) -> bytes:
    """Reads a file that may be replaced meanwhile, which makes `read_bytes` fail in S3."""
    return path.fs.cat_file(path.path) if is_url(str(path)) else path.read_bytes()


def glob_files(filesystem: Any, pattern: str) -> dict[str, Any]:
    """Returns each match's fsspec info. fsspec's glob would treat a failed S3 listing as empty."""
    from fsspec.utils import glob_translate

    if "s3" not in filesystem.protocol:
        return filesystem.glob(pattern, detail=True)
    root, _, stem = re.split(r"[*?[]", pattern)[0].rpartition("/")
    regex = re.compile(glob_translate(pattern))
    if re.search(r"/|\*\*", pattern.removeprefix(f"{root}/")):
        found = filesystem.find(root, prefix=stem, detail=True)
    else:  # The pattern stays in one folder, so its subfolders, which may be huge, are not listed.
        listing = filesystem.ls(root, detail=True) if filesystem.exists(root) else []
        found = {info["name"]: info for info in listing}
    return {name: info for name, info in found.items() if regex.match(name)}


def check_bucket(path: str) -> None:
    """Raises if an S3 bucket is missing. It needs permission to list only the path's prefix."""
    if path.startswith("s3://"):
        bucket, _, prefix = path.removeprefix("s3://").partition("/")
        remote: Any = as_path(path)
        try:
            remote.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        except FileNotFoundError:
            raise UserError(
                f"There is no bucket for {path}. Create it, or check the name."
            ) from None


def scratch_dir(name: str) -> Path:
    """Returns a path in the current user's temporary folder. It depends only on `name`."""
    root = Path(tempfile.gettempdir(), f"orchestrator-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise UserError(f"{root} belongs to another user. Set TMPDIR to a folder of your own.")
    return root / hashlib.sha256(name.encode()).hexdigest()[:16]


def without_job_prefix(path: str) -> str:
    """Removes the folder into which Ray unpacked a job's files, as it differs between clusters."""
    return re.sub(r"^.*/_ray_pkg_\w+(/|$)", "", path)
