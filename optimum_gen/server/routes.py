"""The routes that take a body. A new protocol is a module in `protocols/`, and a line here."""

from optimum_gen.server.protocols import chat, completions, messages, nemo, responses, tokenizing

GENERATING_ROUTES = [
    nemo.ROUTE,
    completions.ROUTE,
    chat.ROUTE,
    responses.ROUTE,
    messages.ROUTE,
]
ROUTES = {route.path: route for route in (*GENERATING_ROUTES, messages.COUNTING_ROUTE, *tokenizing.ROUTES)}
