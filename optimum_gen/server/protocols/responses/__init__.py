"""OpenAI's `/v1/responses`: a chat whose turns are items, and whose stream has typed events."""

from optimum_gen.server.protocols.responses.responder import ResponsesResponder
from optimum_gen.server.responder import Route

ROUTE = Route("POST", "/v1/responses", ResponsesResponder)
