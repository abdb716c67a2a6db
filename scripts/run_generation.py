#!/usr/bin/env python
"""Generate text: `optimum-gen generate` under optimum-habana's name for it."""

import sys

from _checkout import run

if __name__ == "__main__":
    sys.exit(run("generate"))
