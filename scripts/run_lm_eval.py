#!/usr/bin/env python
"""Score a model with lm-eval, with the flags and the output of optimum-habana's script of this name."""

import sys

from _checkout import run

if __name__ == "__main__":
    sys.exit(run("run_lm_eval"))
