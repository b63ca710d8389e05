"""This module keeps the passwords and tokens of URLs out of whatever is printed or saved."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from strategies import UserError

HIDDEN = "***"
CREDENTIALS = re.compile(
    r"""
      (?P<before> https?:/+ ) [^\s/]+ (?=@)                       # https://TOKEN@host
    | (?P<scheme> :/+ ) [^\s/:\[]* : [^\s/]* (?=@)                # ftp://USER:PASSWORD@host
    | (?P<typed> :// ) [^\s/:\[]* : (?!\d+\b|[\s:]) [^\n@]* (?=@) # The password has a / or a space.
    | (?<![^\s=]) [\w.-]+ : [^\s/]+ (?=@[\w.-]+:\d)               # USER:PASSWORD@host:port
    """,
    re.VERBOSE | re.IGNORECASE,
)
QUERY = re.compile(
    r"(https?:/[^\n?]*?[?]|:/[^\n?]*?[?#](?=[\w.%-]+=))(\S+?)(?=['\".,:;)\]]*(?:\s|$))",
    re.IGNORECASE,
)
"""This matches the start of a URL, and its query without the punctuation that follows it."""
WEBHOOK = re.compile(r"(log\.web_?hook\w*=)[^\s]*[^\s'\".,:;)]")
"""All of a webhook's URL is a secret, so it is recognised by its key."""
PUBLIC_NAMES = (
    "accessType alt branch config confirm dataset date dl download end export file fileName format "
    "from gid id inline lang language length limit name offset output page path raw ref rev "
    "revision sheet split start subset to tqx type usp v version versionId year"
)
"""Servers give their tokens all kinds of names, so every parameter but these counts as a secret."""
PUBLIC_PARAMETER = re.compile(rf"({'|'.join(PUBLIC_NAMES.split())})=[\w.%/:+-]*", re.IGNORECASE)


def hide_secrets(text: str) -> str:
    """Returns the text with each of its URLs in the form https://***@host/a.txt?token=***."""
    if "log.web" in text:
        text = WEBHOOK.sub(rf"\1{HIDDEN}", text)
    if "@" in text:
        text = CREDENTIALS.sub(lambda match: "".join(match.groups("")) + HIDDEN, text)
    if "?" in text or "#" in text:
        text = QUERY.sub(lambda m: m[1] + "&".join(map(_hide_parameter, m[2].split("&"))), text)
    return text


def _hide_parameter(parameter: str) -> str:
    if PUBLIC_PARAMETER.fullmatch(parameter):
        return parameter
    name = re.match(r"[\w.%-]+=(?=[^=])", parameter)
    return f"{name[0] if name else ''}{HIDDEN}"


def without_secrets(url: str) -> str:
    """Returns the part of a URL that stays the same when its password or its token is renewed."""
    if "://" not in url:
        return url
    address, _, query = hide_secrets(url).replace(f"{HIDDEN}@", "").partition("?")
    public = "&".join(part for part in query.split("&") if HIDDEN not in part)
    return f"{address}?{public}" if public else address


def require_secrets(key: str, url: str) -> None:
    """Raises if the URL comes from a saved config, which has no passwords and no tokens."""
    if "://" in url and re.search(r"/\*{3}@|[?&]([\w.%-]+=)?\*{3}", url):
        raise UserError(
            f"{key} is {url}, because a run never saves the password or the token of a URL. "
            f"Give {key} again, with the whole URL. A new password or token is accepted."
        )


@contextmanager
def secrets_hidden() -> Iterator[None]:
    """Hides the secrets in the message of any error that the block or decorated function raises."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link:
            link.args = tuple(hide_secrets(a) if isinstance(a, str) else a for a in link.args)
            link = link.__context__
        raise
