"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`: a chat whose turns are lists of content blocks."""

from optimum_gen.server.protocols.messages.responder import MessagesResponder, count_tokens, error_body
from optimum_gen.server.responder import Route

KEY_HEADER = "x-api-key"
ROUTE = Route("POST", "/v1/messages", MessagesResponder, error_body, KEY_HEADER)
COUNTING_ROUTE = Route("POST", "/v1/messages/count_tokens", count_tokens, error_body, KEY_HEADER)
