"""The model inside a replica. The driver calls `open`, `load` and `warm_up` in turn, and again after each restart."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from optimum_gen.engine.collector import spare_what_is_loaded
from optimum_gen.engine.session import Session
from optimum_gen.engine.warm_up import Workload
from optimum_gen.generator import Generator
from optimum_gen.loading.startup import Startup
from optimum_gen.options import Options
from optimum_gen.replicas import host, ranks
from optimum_gen.request import Generate, Request

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Opened(NamedTuple):
    """What only a process with the device can know."""

    options: Options
    dtype: str
    max_length: int
    limit: str  # its cause, as a refusal gives it


def open_copy(
    start: ranks.Start, options: Options, worker_env: host.WorkerEnv, index: int, die: ranks.Die
) -> ModelCopy:
    host.enter(worker_env, index)
    if options.recipe_cache is not None:
        options = dataclasses.replace(options, recipe_cache=os.path.join(options.recipe_cache, f"replica-{index}"))
    if worker_env.ranks > 1:
        ranks.start_others(worker_env.ranks, start, options, die)
    return ModelCopy(start(options))


class ModelCopy:
    def __init__(self, startup: Startup) -> None:
        self._startup = startup
        self.session: Session | None = None
        self._leading = contextlib.ExitStack()

    def open(self) -> Opened:
        startup = self._startup
        return Opened(
            startup.options, str(startup.device.dtype), startup.processor.max_length, startup.processor._limit
        )

    def load(self) -> None:
        self._startup.group.share(None)
        self.session = Generator.from_startup(self._startup).session
        self._leading.enter_context(self.session.leading())
        self._startup.processor.grammars.prepare()
        spare_what_is_loaded()

    def warm_up(self, workload: Workload) -> None:
        assert self.session is not None
        self.session.warm_up(workload)
        spare_what_is_loaded()

    def inspect(self, function: Callable[[Startup], T]) -> T:
        return function(self._startup)

    def prompt_logits(self, token_ids: list[int]) -> Tensor:
        assert self.session is not None
        return self.session.prompt_logits(token_ids)

    def with_grammar(self, request: Request) -> Request:
        if not isinstance(request.task, Generate) or not request.params.constraint:
            return request
        grammar = self._startup.processor.grammars.compile(request.params)
        return dataclasses.replace(request, task=dataclasses.replace(request.task, grammar=grammar))
