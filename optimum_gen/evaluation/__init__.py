"""lm-eval integration. Importing this registers the model `optimum-gen` with the harness."""

import importlib.util

from optimum_gen.errors import InputError
from optimum_gen.extras import install_command

if importlib.util.find_spec("lm_eval") is None:
    raise InputError(f"Evaluation needs lm-eval. Run `{install_command('eval')}`.")

from optimum_gen.evaluation.lm import OptimumGenLM

__all__ = ["OptimumGenLM"]
