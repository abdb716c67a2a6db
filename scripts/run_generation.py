#!/usr/bin/env python
"""Generate text: `optimum-gen generate` with the name, the defaults and the output of optimum-habana's script."""

import sys

from _checkout import run

if __name__ == "__main__":
    sys.exit(run("run_generation"))
