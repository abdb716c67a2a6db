"""lm-eval integration. Importing this registers the model `optimum-gen` with the harness."""

import importlib.util

from optimum_gen.errors import InputError

if importlib.util.find_spec("lm_eval") is None:
    raise InputError("Evaluation needs lm-eval: pip install 'optimum-gen[eval]'.")

from optimum_gen.evaluation.lm import OptimumGenLM

__all__ = ["OptimumGenLM"]
