"""This program runs a job's driver, and starts it again if it is killed.

`submit` makes it the job's command: `python -m orchestrator.commands.restart LIMIT COMMAND...`.
It runs on the cluster, so it works after `submit` itself has returned.
"""

import argparse
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
STEADY_SECONDS = 600
"""A driver that has lived this long resets the count of restarts."""
EXIT_SIGNAL_BASE = 128


def run_with_restarts(command: Sequence[str], limit: int) -> int:
    """Returns the last driver's exit status. One that exits by itself is not started again."""
    stops: list[int] = []
    for number in STOP_SIGNALS:  # `ray job stop` signals the driver too, which saves and exits.
        signal.signal(number, lambda number, _: stops.append(number))
    restarts = 0
    while not stops:
        started = time.monotonic()
        if (status := subprocess.run(command, check=False).returncode) >= 0:
            return status
        if stops or -status in STOP_SIGNALS:
            return EXIT_SIGNAL_BASE - status
        restarts = 1 if time.monotonic() - started > STEADY_SECONDS else restarts + 1
        problem = f"The driver was ended by signal {-status} ({signal.strsignal(-status)})."
        if restarts > limit:
            print(f"Error: {problem} The limit of {limit} restarts has been reached.")
            return EXIT_SIGNAL_BASE - status
        print(f"{problem} It is started again (restart {restarts} of {limit}).", flush=True)
    return EXIT_SIGNAL_BASE + stops[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Starts a command again if it is killed.")
    parser.add_argument("limit", type=int, help="the most restarts")
    parser.add_argument("command", nargs=argparse.PARSER)
    args = parser.parse_args()
    sys.exit(run_with_restarts(args.command, args.limit))
