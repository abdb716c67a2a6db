"""What the engine asks of whatever drafts tokens. drafter.py and verifier.py check the drafts of all."""

# ruff: noqa: B027

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

from optimum_gen.engine.batch import Batch
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes import Shape, Shapes
from optimum_gen.engine.state import RequestState

if TYPE_CHECKING:
    from optimum_gen.engine.runner import Runner
    from optimum_gen.engine.warm_up import Workload

Drafts = dict[Sequence, list[int]]


class Proposer(ABC):
    """A source of drafts. Any token is a sound draft, so a proposer can cost time but never change a text.

    On several ranks each has its own, and all must decide alike: there none may look at a clock.
    """

    needs_tokens = True  # whether the host must read each token as soon as it is picked
    has_withdrawn = False  # it drafts no more, and what is left of its last drafts is dropped

    @abstractmethod
    def propose(self, rooms: Mapping[Sequence, int], shapes: Shapes, capacity: int) -> tuple[int, Drafts]:
        """The next decode step's query length, and for some of its sequences at most so many tokens. Host work only."""

    @abstractmethod
    def forget(self, request: RequestState) -> None:
        """It has ended, or has been preempted."""

    def judge(self, sequence: Sequence, is_kept: bool) -> None:
        """The verdict on each drafted token in turn, up to the first that is not kept."""

    def note_cache_exposed(self) -> None:
        """The user has been given the model's cache, and may from now on change it between any two tokens."""

    # The rest is for those that run on the device.

    def start(self, runner: Runner) -> None:
        """From now on, this runs the model."""

    def reserve(self, capacity: int) -> None:
        """The model's cache is to hold sequences this long."""

    def before(self, batch: Batch) -> None:
        """The model is about to run. Tokens that `propose` only left room for are filled in now."""

    def after(self, batch: Batch) -> None:
        """The model has run."""

    def warm_up(self, workload: Workload, steps: list[Shape]) -> None:
        """The model has just run these, which all have one capacity."""

    def runners(self) -> list[Runner]:
        """Those that hold its own caches."""
        return []

    def forget_prefixes(self) -> None:
        """What its caches hold is no longer valid. No request is running."""

    def release(self) -> None:
        """The model's cache is gone."""
