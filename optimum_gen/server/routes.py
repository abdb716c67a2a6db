"""The routes that take a body. A new protocol is a module in `protocols/`, and a line here."""

from optimum_gen.server.protocols import (
    chat,
    completions,
    embeddings,
    messages,
    nemo,
    rerank,
    responses,
    score,
    tokenizing,
)

GENERATING_ROUTES = [
    nemo.ROUTE,
    completions.ROUTE,
    chat.ROUTE,
    responses.ROUTE,
    messages.ROUTE,
]
POOLING_ROUTES = [embeddings.ROUTE, *rerank.ROUTES, *score.ROUTES]
ROUTES = {
    route.path: route for route in (*GENERATING_ROUTES, *POOLING_ROUTES, messages.COUNTING_ROUTE, *tokenizing.ROUTES)
}
