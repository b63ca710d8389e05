"""Where things are: on this machine, in an object store, on the web or on the Hub."""

import errno
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any, TypeVar, cast

from strategies import UserError

S3_OPTIONS = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_SESSION_TOKEN": "token",
    "AWS_ENDPOINT_URL": "endpoint_url",
}
S3_SETTINGS = {
    "use_listings_cache": False,
    "fixed_upload_size": True,  # Cloudflare's R2 refuses uneven parts
    # For the odd 500, which s3fs does not try again. `patiently` goes on from there.
    "config_kwargs": {
        "connect_timeout": 5,
        "retries": {"mode": "standard", "total_max_attempts": 3},
    },
}
T = TypeVar("T")
DATA_ENDING = re.compile(
    r".*[.](txt|text|md|rst|jsonl?|ndjson|[ct]sv|parquet|pq|arrow|feather|gz|bz2|xz|zstd?|zip)",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path


def is_hub_id(path: str) -> bool:
    """OWNER/NAME, and perhaps a path in it, where the current folder has nothing named OWNER."""
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(/.*)?", path)
    return bool(match and not Path(match[1]).exists() and not DATA_ENDING.fullmatch(match[2]))


def place(path: str) -> Path:
    """A URL gives a `UPath`. That has all the methods of a `Path` that we call on either."""
    if not is_url(path):
        return Path(path)
    try:
        import s3fs  # noqa: F401
        from upath import UPath
    except ImportError:
        raise UserError(f"{path} needs two packages: pip install s3fs universal-pathlib") from None

    # The driver's keys and region travel with the path, so the workers need none of their own.
    given = {option: os.environ[name] for name, option in S3_OPTIONS.items() if os.getenv(name)}
    options: dict[str, Any] = given | S3_SETTINGS
    if region := os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION"):
        options["client_kwargs"] = {"region_name": region}
    return cast(Path, UPath(path, **options))


def matching(store: Any, pattern: str) -> dict[str, Any]:
    """Names and facts. In S3, fsspec's glob would take a folder that it fails to list as empty."""
    from fsspec.utils import glob_translate

    if "s3" not in store.protocol:
        return store.glob(pattern, detail=True)
    root, _, stem = re.split(r"[*?[]", pattern)[0].rpartition("/")
    wanted = re.compile(glob_translate(pattern))
    if re.search(r"/|\*\*", pattern.removeprefix(f"{root}/")):
        found = store.find(root, prefix=stem, detail=True)
    else:  # one level, however much is below it
        listing = store.ls(root, detail=True) if store.exists(root) else []
        found = {facts["name"]: facts for facts in listing}
    return {name: facts for name, facts in found.items() if wanted.match(name)}


def check_bucket(path: str) -> None:
    """Listing the path itself needs no right to the rest of the bucket."""
    if path.startswith("s3://"):
        bucket, _, prefix = path.removeprefix("s3://").partition("/")
        store: Any = place(path)
        try:
            store.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        except FileNotFoundError:
            raise UserError(
                f"There is no bucket for {path}. Create it, or check the name."
            ) from None


@contextmanager
def reaching(path: object) -> Iterator[None]:
    """At the start of a command, a store that does not answer is the user's to mend."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not is_url(str(path)):
            raise
        remedy = "Check the bucket's name, the AWS_ keys and AWS_ENDPOINT_URL."
        raise UserError(f"Cannot use {path}: {str(error).rstrip('.')}. {remedy}") from None


def patiently(
    work: Callable[[], T],
    seconds: float | None,
    sleep: Callable[[float], Any] = time.sleep,
    tell: Callable[[Exception], None] = lambda _: None,
) -> T:
    """Tries again through a store's outage, for so long. `sleep` may end that by returning true."""
    deadline, pause = time.monotonic() + (inf if seconds is None else seconds), 0.5
    while True:
        try:
            return work()
        except Exception as error:
            if not _is_an_outage(error):
                raise
            tell(error)
            if time.monotonic() > deadline or sleep(pause := min(2 * pause, 10)):
                raise OSError(errno.EIO, f"the store cannot be used ({error})") from None


def _is_an_outage(error: Exception) -> bool:
    library = type(error).__module__.partition(".")[0]
    is_lasting = isinstance(error, FileNotFoundError)
    return library in ("botocore", "aiobotocore", "aiohttp") or (
        isinstance(error, OSError) and not is_lasting
    )


def scratch(name: str) -> Path:
    """A folder of this user's on this machine, always the same for one name."""
    root = Path(tempfile.gettempdir(), f"orchestrator-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise UserError(f"{root} belongs to another user. Set TMPDIR.")
    return root / hashlib.sha256(name.encode()).hexdigest()[:16]


def outside_its_package(path: str) -> str:
    """Ray unpacks a job's files in another folder on each cluster."""
    return re.sub(r"^.*/_ray_pkg_\w+(/|$)", "", path)
