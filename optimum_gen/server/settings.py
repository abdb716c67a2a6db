"""The server's flags and fixed limits. The command's --help reads this, so it imports nothing heavy."""

import functools
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, replace

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import Vllm, option
from optimum_gen.server.api_keys import by_name, keys_in_file, keys_in_text, single_key

MAX_END_STRINGS = 32  # each is searched for after every token, on the thread that drives the device
MAX_END_STRING_LENGTH = 128
MAX_POOLED_TEXTS = 2048  # to embed or rerank in one request, as at OpenAI
MAX_POOLED_TOKEN_IDS = 300_000  # that a request may give in place of texts to embed
MAX_QUERY_CHARACTERS = 1 << 23  # of a query to rerank by, counted once for each document
MAX_MESSAGES = 4096
MAX_BAD_WORDS = 256  # of up to MAX_END_STRING_LENGTH characters
MAX_TOKENIZED = 1 << 17  # tokens to and from /tokenize and /detokenize, unless --max_length is more
GRAMMAR_THREADS = 1024  # started as needed. Most only wait for their turn, and must not keep a quick grammar out
MAX_JSON_ITEMS = 1 << 17  # in a body, besides token ids. Each takes up to 100 bytes once it is parsed
MAX_LOGPROBS = 1 << 20  # in one answer, alternatives included
NUMBERS_PER_ENTRY = 1 << 14  # an answer takes an entry of the queue for each so many log-probabilities
MAX_STORED_RESPONSES = 4096  # of one API key, that a later request to /v1/responses can refer to
MAX_STORED_BYTES = 256 << 20  # of those together. Each API key has an equal part
SMALL_BODY = 32 << 10  # bytes
LARGEST_BODIES = 32  # the bodies of all open requests share the memory of this many of the largest
SPARE_CONNECTIONS = 1024  # beyond one for each entry of the queue
UPLOAD_SECONDS = 60
PING_SECONDS = 3.0  # the longest silence in a stream, so that no client or proxy takes it for dead
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first
LINGER_SECONDS = 10  # for clients to read their answers, once the engine has stopped
KEY_VARIABLE = "OPTIMUM_GEN_API_KEY"
KEYS_VARIABLE = "OPTIMUM_GEN_API_KEYS"
METRICS_KEY_VARIABLE = "OPTIMUM_GEN_METRICS_KEY"

_limit = functools.partial(option, group="limits")
_tls = functools.partial(option, group="TLS")
_FILE = {"metavar": "FILE"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the operator decides. Each field has the name of its command-line flag."""

    served_model_name: str = option(
        MISSING,
        "the model's names in requests; answers carry the first (default: MODEL as given)",
        flag={"nargs": "+", "metavar": "NAME"},
    )
    other_model_names: Sequence[str] = option(())  # the rest of that flag
    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "the port to listen on; 0 takes a free one", least=0, most=65535)
    api_key: str | None = option(None, f"for all but /health (default: {KEY_VARIABLE})", secret=True, alias="--api-key")
    api_key_file: str | None = option(
        None, "a file of API keys, one on each line as KEY or NAME: KEY. Each has its own share of the server"
    )
    api_keys: str | None = option(
        None, f"several API keys between commas, each as KEY or NAME=KEY (default: {KEYS_VARIABLE})", secret=True
    )
    metrics_key: str | None = option(
        None, f"the only key for /metrics, which opens nothing else (default: {METRICS_KEY_VARIABLE})", secret=True
    )
    allow_unauthenticated: bool = option(False, "with no key, serve beyond loopback and under any host name")
    report_cached_tokens: bool = option(
        False,
        "report cached prompt tokens even without a cache_salt, which lets a client confirm what others sent",
        vllm=Vllm("--enable-prompt-tokens-details"),
    )
    log_prompts: bool = option(False, "write each prompt to the log")
    log_format: str = option("text", "write the log as text, or as one JSON object a line", choices=("text", "json"))
    metrics_port: int | None = option(
        None, "also serve /metrics on this port, where it needs no API key", least=0, most=65535
    )
    metrics_host: str = option("127.0.0.1", "the address that --metrics_port listens on")
    skip_warm_up: bool = option(False, "be ready sooner, and build each graph when a request first needs it")

    max_body_size: int = _limit(4 << 20, "the most bytes in a request's body", least=1)
    max_prompts: int = _limit(128, "the most prompts in a request, times n", least=1)
    max_new_tokens: int | None = _limit(None, "the most new tokens in a sequence (default: all that fit)", least=1)
    max_queue: int = _limit(1024, "the most sequences that may wait beyond the batch, before requests get 429", least=0)
    max_all_probs: int = _limit(1 << 23, "the most numbers in NeMo's full_logprob", least=0)

    warm_up_scoring: bool = option(False, "also build the graphs that score prompts (echo, compute_logprob)")
    allowed_origins: Sequence[str] | None = option(None, "let pages from these origins call the server; * for all")
    allowed_image_folders: Sequence[str] | None = option(
        None, "let requests name image files under these folders", vllm=Vllm("--allowed-local-media-path")
    )
    allowed_image_hosts: Sequence[str] | None = option(
        None, "fetch image URLs from these hosts, each as HOST or HOST:PORT", vllm=Vllm("--allowed-media-domains")
    )

    ssl_certfile: str | None = _tls(None, "serve HTTPS with this PEM certificate and its chain", flag=_FILE)
    ssl_keyfile: str | None = _tls(None, "the certificate's private key (default: in --ssl_certfile)", flag=_FILE)
    ssl_ca_certs: str | None = _tls(None, "the authorities that sign clients' certificates", flag=_FILE)
    ssl_cert_reqs: int = _tls(0, "a client's certificate is ignored (0), optional (1) or required (2)", least=0, most=2)
    ssl_ciphers: str | None = _tls(None, "the ciphers for TLS 1.2, in OpenSSL's form (default: Python's)")

    @property
    def model_names(self) -> list[str]:
        return [self.served_model_name, *self.other_model_names]

    def for_metrics_port(self) -> "Settings":
        """The settings of that port as a server of its own, which only the metrics key guards."""
        assert self.metrics_port is not None
        return replace(
            self,
            host=self.metrics_host,
            port=self.metrics_port,
            api_key=None,
            api_keys=None,
            api_key_file=None,
            allow_unauthenticated=self.allow_unauthenticated or self.metrics_key is not None,
        )

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """All API keys, by name. The first use reads and checks them."""
        listed = []
        if self.api_key is not None:
            listed.append(single_key(self.api_key, f"The API key (--api_key or {KEY_VARIABLE})"))
        if self.api_keys is not None:
            listed += keys_in_text(self.api_keys, f"--api_keys or {KEYS_VARIABLE}")
        if self.api_key_file is not None:
            listed += keys_in_file(self.api_key_file)
        if self.metrics_key is not None:
            own = single_key(self.metrics_key, f"The metrics key (--metrics_key or {METRICS_KEY_VARIABLE})")
            if any(each.key == own.key for each in listed):
                raise InputError(f"{own.place} is also an API key. Give /metrics a key of its own, or none.")
        return by_name(listed)

    @property
    def is_local_only(self) -> bool:
        """Whether being on this host is all that lets a client in."""
        return not self.keys and not self.allow_unauthenticated
