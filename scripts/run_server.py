#!/usr/bin/env python
"""Serve a model over HTTP: `optimum-gen serve`, from a clone."""

import sys

from _checkout import run

if __name__ == "__main__":
    sys.exit(run("serve"))
