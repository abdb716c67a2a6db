"""The driver's record of a request that is on a replica, from which another replica can go on if that one dies."""

import dataclasses

from optimum_gen.replicas.routing import Item
from optimum_gen.request import Generate, Output, Request


class Flight:
    """A request, and what its caller has been given so far."""

    def __init__(self, request: Request, item: Item) -> None:
        self.item = item
        self._request = request
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._cached_tokens: int | None = None  # on the first replica that answered
        self._characters = 0  # delivered
        self._repeated = 0  # of those, how many the present replica has yet to repeat
        self._is_resumed = False

    def depart(self) -> Request:
        """The request to send to a replica. It goes on from the tokens that were delivered."""
        if not self._token_ids:
            return self._request
        self._is_resumed = True
        self._repeated = self._characters
        task = Generate(self._request.params, resume_tokens=tuple(self._token_ids))
        return dataclasses.replace(self._request, task=task)

    def receive(self, output: Output) -> Output:
        """A replica's output, as the caller should see it."""
        self._token_ids += output.token_ids
        self._logprobs += output.logprobs
        self._top_logprobs += output.top_logprobs
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        if self._is_resumed:
            output = self._joined(output, self._cached_tokens)
        self._characters += len(output.text)
        return output

    def _joined(self, output: Output, cached_tokens: int) -> Output:
        """A replica that resumes repeats the text, and does not know the earlier log-probabilities."""
        text = output.text[self._repeated :]
        self._repeated = max(self._repeated - len(output.text), 0)
        result = output.result and [
            dataclasses.replace(
                completion,
                logprobs=self._logprobs or None,
                top_logprobs=self._top_logprobs or None,
                cached_tokens=cached_tokens,
            )
            for completion in output.result
        ]
        return output._replace(text=text, cached_tokens=cached_tokens, result=result)
