"""Counts the device graphs that a card would have to compile.

A lazy collective is refused while compute ops wait for a `mark_step`. vLLM's hpu_communicator.py cuts before an
all-reduce and an all-gather because of a bug in the bridge. A broadcast is queued in the same way, but whether the bug
reaches it is unconfirmed.
"""

from gaudi_standin import settings, stats

_compiled = set()
_pending = []
_pending_collectives = []


def require(recipe, description):
    if recipe not in _compiled:
        _compiled.add(recipe)
        stats.count("compilations", description)


def add_op(signature):
    """`signature` is the op's name, then its operands' layouts and dtypes and its integer arguments."""
    if settings.LAZY:
        _pending.append(hash(signature))
    else:
        require(signature, signature)


def add_collective(signature):
    """Queues a lazy collective."""
    if len(_pending) > len(_pending_collectives):
        raise RuntimeError(f"with lazy collectives, {signature[0]} needs a mark_step after the ops before it")
    add_op(signature)
    _pending_collectives.append(signature)


def flush():
    if _pending:
        require(hash(tuple(_pending)), f"a lazy graph of {len(_pending)} ops")
        _pending.clear()
        _pending_collectives.clear()
