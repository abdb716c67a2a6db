"""Runs a command on a real pseudo-terminal, as a user at a keyboard would."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

PATIENCE_SECONDS = 240


class Terminal:
    """`optimum-gen` with these arguments. The terminal controls it, so that Ctrl-C becomes a signal."""

    def __init__(self, *arguments, cwd=None):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 200, 0, 0))
        take_terminal = "import fcntl, runpy, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
        program = take_terminal + "runpy.run_module('optimum_gen', run_name='__main__')"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program, *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            cwd=cwd,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "NO_COLOR": ""},
            start_new_session=True,
        )
        os.close(slave)
        self.screen = b""  # all that it has written
        self._seen = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """Wait for new output that matches, and return it up to the end of the match."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.compile(pattern.encode(), re.DOTALL).search(self.screen, self._seen)):
            is_ready = select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]
            try:
                more = os.read(self._master, 1 << 16) if is_ready else b""
            except OSError:  # the command has ended
                more = b""
            assert more, f"{pattern!r} never came, after {self.screen[self._seen :][-2000:]!r}"
            self.screen += more
        text, self._seen = self.screen[self._seen : found.end()], found.end()
        return text.decode(errors="replace")
