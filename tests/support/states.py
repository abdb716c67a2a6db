"""The engine's own state of a request, for tests that feed it tokens by hand."""

from optimum_gen.engine.state import RopeLimits
from optimum_gen.engine.tasks import new_state
from optimum_gen.request import Request
from optimum_gen.text.vocabulary import Vocabulary

NO_TEXT = Vocabulary(None, frozenset())


def state_of(request, vocabulary=NO_TEXT):
    return new_state(0, request, vocabulary, RopeLimits())


def bare_sequence(prompt, params, vocabulary=NO_TEXT, streams=False):
    """With `params` as they are given."""
    return state_of(Request.to_generate(prompt, params, streams), vocabulary)


def checked_sequence(processor, prompt, params, streams=False):
    """With the prompt tokenized and `params` filled in, as for a caller."""
    return state_of(processor.request(prompt, params, streams=streams), processor.vocabulary)
