"""The harness's ways of saying things, in this package's terms."""

import functools
import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import declared
from optimum_gen.options import HUB_KEYWORDS, Options
from optimum_gen.params import SAMPLING_ONLY, SamplingParams
from optimum_gen.replicas.settings import ReplicaOptions
from optimum_gen.startup.local import open_run
from optimum_gen.startup.replicated import open_replicated
from optimum_gen.startup.state import Startup

logger = logging.getLogger(__name__)

AUTO_BATCH_SIZE = 8
ALIASES = {"revision": "model_revision", "peft": "peft_model"}  # the `hf` model's names
# Arguments of the `hf` model that are taken only with these values, and what to do about another.
ALWAYS = {
    "backend": (("default", "causal"), "Only causal models run here."),
    "parallelize": ((False, None), "For several cards, give replicas=N, or start the command with gaudi_spawn.py."),
    "logits_cache": ((True, False), "It must be True or False."),
    "softmax_dtype": (("float32", None), "Log-probabilities are always computed in float32."),
}
NOT_FOR_TASKS = {"end_strings", "max_new_tokens", "eos_alias", "hold_end_strings", "is_chat", "known_tokens_only"}
NOT_FOR_TASKS |= {"stop_token_ids", "skip_special_tokens", "keep_tokens"}  # answers are decoded and cut as `hf` does
GENERATION_KEYWORDS = declared(SamplingParams).keys() - NOT_FOR_TASKS


def start(
    pretrained: Any,
    tokenizer: Any = None,
    batch_size: int | str = 1,
    max_batch_size: int | None = None,
    use_fast_tokenizer: bool | None = True,
    **keywords: Any,
) -> Startup:
    """Open the device, and read the config and tokenizer of a named or a loaded model."""
    if pretrained is None:
        raise InputError("Name the model with pretrained, as in --model_args pretrained=MODEL.")
    keywords = {ALIASES.get(name, name): value for name, value in keywords.items()}
    for name, (allowed, advice) in ALWAYS.items():
        if (value := keywords.pop(name, allowed[0])) not in allowed:
            raise InputError(f"{name}={value} is not supported. {advice}")
    if use_fast_tokenizer is False:
        logger.warning("use_fast_tokenizer has no effect. In Python, tokenizer takes one that you loaded.")
    hub = {name: keywords.pop(name) for name in HUB_KEYWORDS if name in keywords}
    # The harness reads `revision=2024` as a number.
    hub |= {name: str(hub[name]) for name in ("model_revision", "subfolder") if hub.get(name) is not None}
    keywords["batch_size"] = _batch_size(batch_size, max_batch_size)
    replica_options = ReplicaOptions(
        **{name: keywords.pop(name) for name in declared(ReplicaOptions) if name in keywords}
    )
    if hasattr(pretrained, "config"):
        if replica_options.replicas:
            raise InputError("Each replica loads the model itself, so pretrained must be a Hub id or a folder.")
        return open_run(Options.from_keywords(keywords).for_many_requests(), pretrained, tokenizer)
    options = Options.from_keywords(keywords).for_many_requests()
    start_one: Callable[[Options], Startup] = functools.partial(
        open_run, model=str(pretrained), tokenizer=tokenizer, **hub
    )
    if replica_options.replicas:
        return open_replicated(replica_options, start_one, options, str(pretrained), tokenizer, is_live=False, **hub)
    return start_one(options)


def _batch_size(given: int | str, most: int | None) -> int | str:
    if str(given).startswith("auto"):
        logger.warning("batch_size %s does not search here. It is max_batch_size, or else %d.", given, AUTO_BATCH_SIZE)
        return most or AUTO_BATCH_SIZE
    return int(given) if isinstance(given, str) and given.isdecimal() else given


def sampling_params(keywords: Mapping[str, Any], until: list[str], max_new_tokens: int, seed: int) -> SamplingParams:
    """`keywords` is what a task's generation_kwargs hold beside its stop strings and token budget."""
    if unknown := sorted(keywords.keys() - GENERATION_KEYWORDS):
        raise InputError(
            f"The generation setting {unknown[0]!r} is not supported. "
            f"These are: until, max_gen_toks, max_length, min_length, {', '.join(sorted(GENERATION_KEYWORDS))}."
        )
    if keywords.get("num_return_sequences", 1) != 1:
        raise InputError("num_return_sequences must be 1 in an evaluation. Use the task's `repeats`.")
    # transformers does not check what greedy decoding ignores, so tasks hold such values as top_k=-1.
    used = {name: value for name, value in keywords.items() if keywords["do_sample"] or name not in SAMPLING_ONLY}
    used["seed"] = seed
    return SamplingParams(**used, end_strings=until, max_new_tokens=max_new_tokens, eos_alias=False)


def request_seed(base: int, context: str, repeat: int) -> int:
    """A draw depends on its request alone, and not on the batch, the other tasks or what was cached."""
    digest = hashlib.sha256(f"{base} {repeat} {context}".encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:7], "big")
