"""Which kind of state each task gets in an engine. A new task is one entry here."""

from collections.abc import Callable

from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.scoring import Scoring
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.state import RequestState, RopeLimits
from optimum_gen.request import Generate, Request, ScoreTask
from optimum_gen.text.vocabulary import Vocabulary


def _generating(request_id: int, request: Request, vocabulary: Vocabulary, limits: RopeLimits) -> RequestState:
    kind = BeamSearch if request.params.beams > 1 else Sequence
    return kind(request_id, request, vocabulary, limits)


def _scoring(request_id: int, request: Request, vocabulary: Vocabulary, limits: RopeLimits) -> RequestState:
    return Scoring(request_id, request)


_STATE_OF_TASK: dict[type, Callable[[int, Request, Vocabulary, RopeLimits], RequestState]] = {
    Generate: _generating,
    ScoreTask: _scoring,
}


def new_state(request_id: int, request: Request, vocabulary: Vocabulary, limits: RopeLimits) -> RequestState:
    return _STATE_OF_TASK[type(request.task)](request_id, request, vocabulary, limits)
