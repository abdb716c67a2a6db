"""The packages of the optional features, for the messages that ask for them. A test holds them to pyproject.toml."""

import shlex

REQUIREMENTS = {
    "deepspeed": ["deepspeed>=0.14.4"],
    "fp8": ["neural-compressor-pt>=3.5"],
    "eval": ["lm-eval>=0.4.13,<0.5", "datasets>=2.16"],
    "serve": ["fastapi>=0.110", "uvicorn>=0.29,<0.59", "pydantic>=2.6", "prometheus-client>=0.20"],
    "ray": ["ray>=2.61,<2.62"],
    "vision": ["pillow>=10.1"],
}


def install_command(extra: str) -> str:
    """It names the packages themselves. This project is not on PyPI, where its name could be anybody's."""
    return shlex.join(["pip", "install", *REQUIREMENTS[extra]])
