"""The model inside a replica. The driver calls `open`, `load` and `warm_up` in turn, and again after each restart."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from optimum_gen.config import RunConfig
from optimum_gen.engine.collector import spare_what_is_loaded
from optimum_gen.engine.session import Session
from optimum_gen.engine.warm_up import Workload
from optimum_gen.options import Options
from optimum_gen.replicas import host, ranks
from optimum_gen.replicas.loader import Loader
from optimum_gen.request import Generate, Request
from optimum_gen.sampling.trials import TRIALS

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Opened(NamedTuple):
    """What only a process with the device can know."""

    config: RunConfig
    dtype: str  # of the activations


def open_copy(loader: Loader, options: Options, worker_env: host.WorkerEnv, index: int, die: ranks.Die) -> ModelCopy:
    """Make this process replica `index`, start its other ranks, and open its run."""
    host.enter(worker_env, index)
    TRIALS.relax()
    if options.recipe_cache is not None:
        options = dataclasses.replace(options, recipe_cache=os.path.join(options.recipe_cache, f"replica-{index}"))
    if worker_env.ranks > 1:
        ranks.start_others(worker_env.ranks, loader, options, die)
    return ModelCopy(loader.open(options), loader.build)


class ModelCopy:
    """One copy of the model: a run that a `Loader` has opened, and the function that loads it."""

    def __init__(self, run: Any, build: Callable[[Any], Session]) -> None:
        self._run = run
        self._build = build
        self.session: Session | None = None
        self._leading = contextlib.ExitStack()

    def open(self) -> Opened:
        return Opened(self._run.config, str(self._run.device.dtype))

    def load(self) -> None:
        self._run.group.share(None)
        self.session = self._build(self._run)
        self._leading.enter_context(self.session.leading())
        if "generate" in self._run.processor.abilities:
            self._run.processor.grammars.prepare()
        spare_what_is_loaded()

    def warm_up(self, workload: Workload) -> None:
        assert self.session is not None
        self.session.warm_up(workload)
        spare_what_is_loaded()

    def inspect(self, function: Callable[[Any], T]) -> T:
        return function(self._run)

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        assert self.session is not None
        return self.session.prompt_logits(token_ids)

    def with_grammar(self, request: Request) -> Request:
        if not isinstance(request.task, Generate) or not request.params.constraint:
            return request
        grammar = self._run.processor.grammars.compile(request.params)
        return dataclasses.replace(request, task=dataclasses.replace(request.task, grammar=grammar))
