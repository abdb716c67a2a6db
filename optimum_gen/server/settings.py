"""What the operator decides. The command's --help reads this, so it imports nothing heavy."""

from dataclasses import dataclass, field

MAX_END_STRINGS = 32  # each is searched for after every token, on the thread that drives the device
MAX_END_STRING_LENGTH = 128
MAX_MESSAGES = 4096
MAX_JSON_ITEMS = 1 << 17  # in a body, besides token ids. Each takes up to 100 bytes once it is parsed
MAX_LOGPROBS = 1 << 20  # in one answer, alternatives included
NUMBERS_A_PLACE = 1 << 14  # an answer takes a place in the queue for each so many log-probabilities
SMALL_BODY = 32 << 10  # bytes
LARGEST_BODIES = 32  # the bodies of all open requests share the memory of this many of the largest
SPARE_CONNECTIONS = 1024  # beyond one for each place in the queue
UPLOAD_SECONDS = 60
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first
LINGER_SECONDS = 10  # for clients to read their answers, once the engine has stopped


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field has the name of its command-line flag."""

    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    log_prompts: bool = False
    skip_warm_up: bool = False

    max_body_size: int = 4 << 20
    max_prompts: int = 128
    max_new_tokens: int | None = None
    max_queue: int = 1024
    max_all_probs: int = 1 << 23

    warm_up_scoring: bool = False
