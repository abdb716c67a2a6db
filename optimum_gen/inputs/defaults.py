"""The one rule for a checkpoint's settings: what a request leaves unset comes from the generation config.

Whether to sample is the exception, and is always the request's choice. A setting that would change the answer and
cannot be applied refuses the requests that it would change. transformers' `generate` defines what each one means.

Two differ: a match of `stop_strings` that begins in the prompt does not count, and a text that `forced_eos_token_id`
cuts still ends with the reason `length`.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.values import MAX_BIAS
from optimum_gen.loading import generation_config as known
from optimum_gen.params import DEFAULT_NEW_TOKENS, FALLBACKS, SAMPLING_ONLY, SamplingParams
from optimum_gen.sampling.bans import StepRules

if TYPE_CHECKING:
    from optimum_gen.loading.source import Source

# The settings that fill a field of `SamplingParams` with another name.
SETTING_OF_FIELD = {"logit_bias": "sequence_bias", "end_strings": "stop_strings"}


def cure(name: str) -> str:
    return (
        f"To run without it, start with --ignore_generation_config {name} "
        f"(in Python and in --model_args: ignore_generation_config={name!r})."
    )


class CheckpointDefaults:
    """A checkpoint's generation settings, less those that the option `ignore_generation_config` names."""

    def __init__(self, source: Source, ignored: str | None = None) -> None:
        skipped = _ignored_names(ignored)
        stored = known.stated_settings(source.generation_config)
        self._stored = {name: value for name, value in stored.items() if name not in skipped}
        self._disputed = {name: value for name, value in source.disputed_settings.items() if name not in skipped}
        self._vocab_size: int = source.config.vocab_size
        self._has_tokenizer = source.tokenizer is not None

    def get(self, name: str, fallback: Any = None) -> Any:
        return self._stored.get(name, fallback)

    def choose(self, name: str, given: Any, fallback: Any) -> Any:
        """For an API with defaults of its own, which hold only where the request and the checkpoint are silent."""
        return self.get(name, fallback) if given is None else given

    def budget(self, prompt_length: int) -> int | None:
        """How many new tokens the checkpoint allows, if it says. A max_length that the prompt fills says nothing."""
        left = self.get("max_length", 0) - prompt_length
        return self.get("max_new_tokens") or (left if left > 0 else None)

    def fill(self, params: SamplingParams, prompt_length: int, room: int) -> SamplingParams:
        """`params` with a value in every unset field. An unset budget shrinks to the `room` after the prompt."""
        filled: dict[str, Any] = {}
        for name, fallback in FALLBACKS.items():
            if getattr(params, name) is None:
                applies = params.do_sample or name not in SAMPLING_ONLY
                filled[name] = self.get(name, fallback) if applies else fallback
        filled |= self._lengths(params, prompt_length, room)
        if biases := self._token_biases():
            filled["logit_bias"] = biases | dict(params.logit_bias or {})
        if stops := self._stop_strings():
            filled["end_strings"] = tuple(dict.fromkeys([*params.end_strings, *stops]))
        try:
            resolved = params.updated(**filled)
        except InputError as error:  # the caller's own values were checked when `params` was made
            names = [SETTING_OF_FIELD.get(field, field) for field in filled if field in str(error)]
            name = next((name for name in names if name in self._stored), "all")
            raise InputError(f"The checkpoint's generation config does not fit: {error} {cure(name)}") from error
        self._refuse_disputed(params, resolved)
        self._refuse_unsupported(resolved)
        return resolved

    def step_rules(self, params: SamplingParams, prompt_length: int) -> StepRules:
        """The tokens that the first and the last step of a filled request must avoid, or choose from."""
        banned: dict[int, frozenset[int]] = {}
        forced: dict[int, frozenset[int]] = {}
        forces_bos = prompt_length == 1 and "forced_bos_token_id" in self._stored
        if suppressed := self.get("begin_suppress_tokens"):
            banned[1 if forces_bos else 0] = frozenset(each for each in suppressed if 0 <= each < self._vocab_size)
        if not _is_masked(params):  # the request itself says how its text begins and ends
            if forces_bos:
                forced[0] = self._forced_tokens("forced_bos_token_id", params)
            if self._forces_eos(params):
                forced[(params.max_new_tokens or 1) - 1] = self._forced_tokens("forced_eos_token_id", params)
        return StepRules(banned, forced, self._vocab_size)

    def _lengths(self, params: SamplingParams, prompt_length: int, room: int) -> dict[str, Any]:
        lengths: dict[str, Any] = {}
        budget = params.max_new_tokens
        if budget is None:
            runs_to_its_end = params.is_chat and not params.ignore_eos
            wanted = self.budget(prompt_length) or (room if runs_to_its_end else DEFAULT_NEW_TOKENS)
            budget = max(min(wanted, room), params.min_new_tokens or 0, 1)
            lengths["max_new_tokens"] = budget
            lengths["is_open_ended"] = not params.ignore_eos and "max_new_tokens" not in self._stored
        least = params.min_new_tokens
        if least is None:
            least = self.get("min_new_tokens", max(self.get("min_length", 0) - prompt_length, 0))
        lengths["min_new_tokens"] = min(least, budget - 1 if self._forces_eos(params) else budget)
        return lengths

    def _forces_eos(self, params: SamplingParams) -> bool:
        return "forced_eos_token_id" in self._stored and not (params.ignore_eos or _is_masked(params))

    def _forced_tokens(self, name: str, params: SamplingParams) -> frozenset[int]:
        value = self._stored[name]
        tokens = frozenset([value] if isinstance(value, int) else value)
        if not all(0 <= token < self._vocab_size for token in tokens):
            raise _refusal(name, "outside the vocabulary")
        if params.num_beams != 1 or len(tokens) > 1:  # transformers also changes the scores of forced tokens
            raise _refusal(name, "which is supported only as one token, and without beams")
        return tokens

    def _token_biases(self) -> dict[int, float]:
        biases = {}
        for run, bias in known.bias_entries(self.get("sequence_bias", [])):
            if len(run) > 1 or not abs(bias) <= MAX_BIAS:
                raise _refusal("sequence_bias", f"which is supported only for single tokens, up to ±{MAX_BIAS}")
            if not 0 <= run[0] < self._vocab_size:
                raise _refusal("sequence_bias", "outside the vocabulary")
            biases[run[0]] = bias
        return biases

    def _stop_strings(self) -> list[str]:
        stops = self.get("stop_strings", [])
        if stops and not self._has_tokenizer:
            raise _refusal("stop_strings", "which needs a tokenizer, and this model came without one")
        return [stops] if isinstance(stops, str) else list(stops)

    def _refuse_unsupported(self, params: SamplingParams) -> None:
        for name in known.UNSUPPORTED:
            if name in self._stored and _acts_on(name, params):
                when = " when sampling" if name in known.FOR_SAMPLING else ""
                raise _refusal(name, f"which changes the answer{when} and is not supported")

    def _refuse_disputed(self, given: SamplingParams, resolved: SamplingParams) -> None:
        for name, value in self._disputed.items():
            is_overridden = getattr(given, "max_new_tokens" if name == "max_length" else name, None) is not None
            if _acts_on(name, resolved) and not is_overridden:
                raise InputError(
                    f"The model's config sets {name}={value!r:.60}, and the generation config that was made from it "
                    f"does not. transformers 4 applies it, and 5 does not. To apply it, move it there. {cure(name)}"
                )


def _is_masked(params: SamplingParams) -> bool:
    return bool(params.constraint or params.allowed_token_ids)


def _acts_on(name: str, params: SamplingParams) -> bool:
    """Whether this setting can change the answer to a filled request."""
    if name in known.FOR_SAMPLING:
        return params.do_sample
    if name in known.FOR_BEAMS:
        return params.num_beams != 1
    if name == "penalty_alpha":  # contrastive search takes the place of greedy decoding
        return not params.do_sample and params.num_beams == 1
    if name == "num_return_sequences":
        return params.num_return_sequences == 1 and (params.do_sample or params.num_beams != 1)
    return True


def _refusal(name: str, reason: str) -> InputError:
    return InputError(f"The checkpoint's generation config sets {name}, {reason}. {cure(name)}")


def _ignored_names(ignored: str | None) -> set[str]:
    if not isinstance(ignored, str | None):
        raise InputError(f"ignore_generation_config must be 'all', or names of settings; got {ignored!r:.60}.")
    names = set(re.findall(r"\w+", ignored or ""))
    if unknown := sorted(names - {"all", *known.SETTINGS}):
        raise InputError(
            f"ignore_generation_config cannot name {unknown[0]!r:.60}. It takes all, or any of: "
            f"{', '.join(sorted(known.SETTINGS))}."
        )
    return set(known.SETTINGS) if "all" in names else names
