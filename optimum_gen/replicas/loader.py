"""`Loader`: how a replica opens and loads its copy of the model. The driver sends it to each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from optimum_gen.engine.session import Session
from optimum_gen.options import Options


class Loader(NamedTuple):
    """Two functions, which must be fit to pickle."""

    open: Callable[[Options], Any]  # returns a run with a `config`, a `device`, a `group` and a `processor`
    build: Callable[[Any], Session]  # loads the weights of that run
