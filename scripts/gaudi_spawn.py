#!/usr/bin/env python
"""Run a script on several cards: `optimum-gen spawn` under optimum-habana's name for it."""

import sys

from _checkout import run

if __name__ == "__main__":
    sys.exit(run("spawn"))
