"""A link endpoint checks which other endpoints it can exchange data with over TCP."""

import asyncio
import hmac
import resource
from collections.abc import Mapping
from contextlib import closing, suppress

Address = tuple[str, int]
ATTEMPT_SECONDS = (0.5, 0.5, 1.0)
"""A peer is unreachable if all these attempts fail, so a few lost packets do not count as a cut."""
PEERS_PER_TIMEOUT = 256
"""One thread serves all connections, so with more peers each attempt gets more time."""
ECHO_SECONDS = 30  # A connection that has not sent its message after this long is closed.
MESSAGE_BYTES = 10_000
"""This is more than a jumbo frame, so a link that drops only full-sized packets counts as cut."""
LISTEN_BACKLOG = 4096
_ERRORS = OSError, EOFError  # These include a timeout.


class LinkEndpoint:
    """This class echoes the message of each peer that knows `secret`, and answers nobody else."""

    def __init__(self, secret: bytes) -> None:
        self._message = secret.ljust(MESSAGE_BYTES)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(OSError, ValueError):  # It needs two sockets for each peer at once.
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def __repr__(self) -> str:
        return "Link probe"

    async def listen(self, ip: str) -> Address:
        self._server = await asyncio.start_server(self._echo, ip, 0, backlog=LISTEN_BACKLOG)
        return ip, self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        self._server.close()

    async def unreachable(self, peers: Mapping[str, Address]) -> frozenset[str]:
        """Tries all peers at the same time, and returns the names of those that do not answer."""
        slowdown = max(len(peers) / PEERS_PER_TIMEOUT, 1)
        answers = await asyncio.gather(*(self._reaches(peer, slowdown) for peer in peers.values()))
        return frozenset(name for name, answer in zip(peers, answers, strict=True) if not answer)

    async def _reaches(self, address: Address, slowdown: float) -> bool:
        for seconds in ATTEMPT_SECONDS:
            with suppress(*_ERRORS):
                return await asyncio.wait_for(self._exchange(address), seconds * slowdown)
        return False

    async def _exchange(self, address: Address) -> bool:
        reader, writer = await asyncio.open_connection(*address)
        with closing(writer):
            writer.write(self._message)
            return await reader.readexactly(MESSAGE_BYTES) == self._message

    async def _echo(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(*_ERRORS):
            message = await asyncio.wait_for(reader.readexactly(MESSAGE_BYTES), ECHO_SECONDS)
            if hmac.compare_digest(message, self._message):
                writer.write(message)
