"""Runs Python's command line in a process that is forked with torch already imported.

That saves most of a driver's start-up. Ray and our own command line are not imported yet.
"""

import os
import runpy
import sys
import tempfile

from tests.support.ranks import FORK


class Forked:
    """This class has the part of `Popen` that the tests need. `words` begin with -m or -c."""

    def __init__(self, words, env, cwd, log):
        self._process = FORK.Process(target=_python, args=(words, env, cwd, log))
        self._process.start()
        self.pid, self.kill, self.terminate = (
            self._process.pid,
            self._process.kill,
            self._process.terminate,
        )

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _python(words, env, cwd, log):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    flag, program, *sys.argv[1:] = words
    if flag == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {})
