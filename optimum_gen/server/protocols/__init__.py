"""The wire protocols. Each module has a request's body, its `Responder` and its `Route`, and imports no other."""
