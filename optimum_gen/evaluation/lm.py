"""The model that lm-eval sees. It tokenizes and scores text as the harness's own `hf` model does."""

import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

# This import also lists the harness's own models, which it would not do once ours is in its registry.
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)

from optimum_gen.errors import InputError, require_integer
from optimum_gen.evaluation import arguments
from optimum_gen.evaluation.cache import use_own_table
from optimum_gen.evaluation.harness import Generation, HarnessWorker, Pair
from optimum_gen.jobs.fingerprint import digest_values
from optimum_gen.params import SamplingParams
from optimum_gen.progress import tracked
from optimum_gen.results import Completion
from optimum_gen.startup.state import Startup
from optimum_gen.text.conversation import Chat, prepare
from optimum_gen.text.markers import QUOTE
from optimum_gen.text.rendering import chat_markers

logger = logging.getLogger(__name__)

T = TypeVar("T")
NAME = "optimum-gen"
BUDGET_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the harness reads them all
USUAL_BUDGET = 256  # new tokens, as for `hf`


@register_model(NAME)
class OptimumGenLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a Hub id, a folder or a loaded model. Other keywords are those of `Generator.from_pretrained`.

    Ranks hold slices of one model, so the harness sees one process: rank 0 of a world of 1.
    """

    prepared: ClassVar["OptimumGenLM | None"] = None  # what the harness gets for our name, while a command runs it

    def __init__(
        self,
        pretrained: Any = None,
        *,
        max_length: int | None = None,
        max_gen_toks: int | None = None,
        cut_contexts: bool | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        truncation: bool | None = False,
        **keywords: Any,
    ) -> None:
        super().__init__()
        startup = pretrained if isinstance(pretrained, Startup) else arguments.start(pretrained, **keywords)
        if startup.options.adapters:
            raise InputError("An evaluation scores one model, and takes no --lora_modules. Use --peft_model.")
        self.worker, self.tokenizer = HarnessWorker(startup), startup.processor.tokenizer
        if self.tokenizer is None:
            raise InputError("Evaluation needs a tokenizer, and this model came without one.")
        if startup.processor.chat_template:  # the harness reads the tokenizer's, and records it with the results
            self.tokenizer.chat_template = startup.processor.chat_template
        if max_length is not None:
            require_integer("max_length", max_length, 2, startup.processor.max_length)
        if not isinstance(think_end_token, str | int | None):
            raise InputError(f"think_end_token must be text, such as </think>, or a token id; got {think_end_token!r}.")
        if not isinstance(cut_contexts, bool | None):
            raise InputError(f"cut_contexts must be True or False; got {cut_contexts!r}.")
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking=True needs think_end_token, such as </think>.")
        # The harness's own limit takes no account of RoPE scaling.
        usual = min(resolve_max_length(startup.source.config, self.tokenizer), startup.processor.max_length)
        asked_length = max_length or startup.options.max_length
        self.max_length, self.max_gen_toks = asked_length or usual, max_gen_toks or USUAL_BUDGET
        self._cuts_contexts = bool(asked_length or truncation) if cut_contexts is None else cut_contexts
        # A context that may not be cut gets all the room that there is.
        self._context_limit = self.max_length if self._cuts_contexts else asked_length or startup.processor.max_length
        self._stored_budget = None if max_gen_toks else startup.processor.defaults.get("max_new_tokens")
        self._add_bos_token, self._prefix_token_id, self._truncation = add_bos_token, prefix_token_id, bool(truncation)
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._chat_template_args, self._thinks = (chat_template_args or {}) | thinking, bool(enable_thinking)
        is_id = isinstance(think_end_token, str) and think_end_token.isdecimal()
        self._think_end_token = int(str(think_end_token)) if is_id else think_end_token

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Any:
        return cls.prepared or super().create_from_arg_obj(arg_dict, additional_config)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        known = (self._prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        for token in known:
            if token is not None:
                return token
        raise InputError("The tokenizer has neither BOS nor EOS. Choose a text's first token with prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        """The harness's `--cache_requests` keeps rendered chats under this name, so it covers what renders them."""
        name = self.tokenizer.name_or_path.replace("/", "__")
        return f"{name}-{digest_values(self.tokenizer.chat_template, self._chat_template_args)}"

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to its results."""
        startup = self.worker.startup
        info: dict[str, Any] = {
            "model": NAME,
            "model_dtype": str(startup.device.dtype),
            "model_device": startup.device.name,
            "model_ranks": startup.group.size,
        }
        if startup.deployment is not None:
            replica_options = startup.deployment.replica_options
            info |= {"model_ranks": replica_options.ranks_per_replica, "model_replicas": replica_options.replicas}
        return info

    def close(self) -> None:
        """Ends the replicas, if there are any. Otherwise they last until Python exits."""
        self.worker.startup.close()

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness calls this with its cache, before it looks anything up."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            settings = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | str)}
            use_own_table(cache_hook.dbdict, self.worker, settings)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, truncation: bool = False, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_prefix = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_prefix and self._add_bos_token is not False
        if QUOTE in string and self.tokenizer.chat_template:  # a chat in which a task's text spells a marker
            chat = chat_markers(self.tokenizer, self._template()).read(string)
            tokens = self.worker.startup.processor.tokenize(chat, add_special_tokens)
            if truncation:
                limit = self.tokenizer.model_max_length
                tokens = tokens[-limit:] if self.tokenizer.truncation_side == "left" else tokens[:limit]
        else:
            tokens = self.tokenizer.encode(
                string, add_special_tokens=add_special_tokens, truncation=truncation, verbose=False
            )
        bos = self.tokenizer.bos_token_id
        lacks_bos = add_special_tokens and self._add_bos_token and bos is not None and tokens[:1] != [bos]
        return [bos, *tokens] if lacks_bos else tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness joins and stores plain strings. So a marker that is only text is quoted, for `tok_encode`."""
        if not self.tokenizer.chat_template:
            raise InputError("This model's tokenizer has no chat template. Drop --apply_chat_template.")
        return self._chat(chat_history, add_generation_prompt).text.quoted()

    def _chat(self, chat_history: list[dict[str, str]], add_generation_prompt: bool) -> Chat:
        variables = dict(self._chat_template_args)
        variables.pop("chat_template", None)
        return prepare(
            self.tokenizer,
            self._template(),
            self.worker.startup.processor.tool_format,
            chat_history,
            tools=variables.pop("tools", None),
            chat_template_kwargs=variables,
            continue_final_message=not add_generation_prompt,
            label="A request",
        )

    def _template(self) -> str:
        chosen, tools = (self._chat_template_args.get(key) for key in ("chat_template", "tools"))
        return self.tokenizer.get_chat_template(chosen, tools)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness names a template only here, so the choice is kept for `apply_chat_template`."""
        if isinstance(chat_template, str) and isinstance(self.tokenizer.chat_template, dict):
            self._chat_template_args = self._chat_template_args | {"chat_template": chat_template}
        return super().chat_template(chat_template)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        """Where the context's last token swallows the continuation, `hf` stops. No tokens would score as certain."""
        before, after = super()._encode_pair(context, continuation)
        if continuation and not after:
            text = context[len(context.rstrip()) :] + continuation
            after = self.worker.startup.processor.encode_inside(text, "A continuation")
        return before, after

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise InputError("enable_thinking=True goes only with tasks that generate, and this one scores.")
        pairs = [self._fit(context, continuation) for _, context, continuation in requests]
        self._report_truncation(
            sum(len(pair[0]) < len(request[1]) for pair, request in zip(pairs, requests, strict=True))
        )
        answers = [(0.0, True)] * len(pairs)  # which is right for a continuation of no tokens
        scored = [index for index, (_, continuation) in enumerate(pairs) if continuation]
        scores = self.worker.score([pairs[index] for index in scored])
        for index, score in self._own(scores, len(scored), "Scoring", disable_tqdm):
            answers[scored[index]] = score.logprob, score.is_greedy
            if (texts := requests[scored[index]][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, answers[scored[index]])
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                context, continuation = utils.make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for owner, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            totals[owner] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        tasks, repeats, truncated = [], Counter[str](), 0
        for context, settings in (request.args for request in requests):
            task, is_cut = self._generation_task(context, settings, repeats[context])
            tasks.append(task)
            repeats[context] += 1
            truncated += is_cut
        self._report_truncation(truncated)
        texts = [""] * len(tasks)
        for index, completion in self._own(self.worker.generate(tasks), len(tasks), "Generating", disable_tqdm):
            texts[index] = self._answer(completion, tasks[index][1].end_strings)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _answer(self, completion: Completion, until: Sequence[str]) -> str:
        tokens, marker = completion.token_ids, self._think_end_token
        if marker is None and completion.reasoning_tokens:
            text = self.tokenizer.decode(tokens[completion.reasoning_tokens :], skip_special_tokens=True)
            return postprocess_generated_text(text.lstrip(), until, None)
        if marker is None:
            tokens = self._without_header(tokens)
        if (
            marker in self.worker.startup.processor.vocabulary.special_tokens.values()
        ):  # the decoded text would not have it
            marker = self.tokenizer.convert_tokens_to_ids(marker)
        if not isinstance(marker, int):
            return postprocess_generated_text(self.tokenizer.decode(tokens, skip_special_tokens=True), until, marker)
        start = max((at + 1 for at, token in enumerate(tokens) if token == marker), default=0)
        text = self.tokenizer.decode(tokens[start:], skip_special_tokens=True)
        return postprocess_generated_text(text.lstrip(), until, None)

    def _without_header(self, tokens: list[int]) -> list[int]:
        """The header of gpt-oss's answer holds the plain word `final`, which decoding would keep."""
        chat = self._sample_chat
        if chat is None or not chat.form.thinking:
            return tokens
        header = self.tokenizer.encode(chat.form.text[0], add_special_tokens=False)
        return tokens[len(header) :] if tokens[: len(header)] == header else tokens

    def _generation_task(self, context: str, settings: Any, repeat: int) -> tuple[Generation, bool]:
        import torch  # the harness seeds it, and the device is open by now

        keywords = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        until = [stop for stop in handle_stop_sequences(keywords.pop("until"), self.tokenizer.eos_token) if stop]
        has_bos = bool(self.tokenizer.bos_token) and context.startswith(self.tokenizer.bos_token)
        adds_bos = not has_bos and self._add_bos_token is not False
        whole = self.tok_encode(context, adds_bos, self._truncation) or [self.prefix_token_id]
        total = keywords.pop("max_length", None)
        tokens, budget = self._share_context(whole, keywords.pop("max_gen_toks"), total)
        if self._stored_budget and total is None and all(settings.get(key) is None for key in BUDGET_KEYS):
            budget = min(self._stored_budget, self.worker.startup.processor.max_length - len(tokens))
        if (least := keywords.pop("min_length", None)) is not None:
            require_integer("min_length", least, 0)
            keywords.setdefault("min_new_tokens", max(least - len(tokens), 0))
        if isinstance(keywords.get("min_new_tokens"), int):
            keywords["min_new_tokens"] = min(keywords["min_new_tokens"], budget)
        seed = arguments.request_seed(keywords.get("seed", torch.initial_seed()), context, repeat)
        params = self._behind_reasoning(context, arguments.sampling_params(keywords, until, budget, seed))
        if any(stop.startswith(" ") for stop in until):
            # An answer is decoded alone, like a chat's, so a stop must not match a first space that it will lack.
            params = params.updated(is_chat=True)
        self.worker.startup.processor.request(tokens, params)  # refuses what it must before the weights load
        return (tokens, params), len(tokens) < len(whole)

    def _behind_reasoning(self, context: str, params: SamplingParams) -> SamplingParams:
        """`params` with the markers of the reasoning, so that a task's stop strings act only on the answer."""
        if params.reasoning_end is not None:
            return params
        if isinstance(marker := self._think_end_token, int):
            return params.updated(reasoning_end=self.tokenizer.decode([marker]))
        if marker:
            return params.updated(reasoning_end=marker)
        chat = self._sample_chat
        if chat is None or chat.thinking is None:
            return params
        is_open = context.rstrip().endswith(chat.thinking.opener)
        closer = chat.thinking.closer + (chat.form.text[0] if chat.form.thinking else "")
        return params.updated(reasoning_start=None if is_open else chat.thinking.opener, reasoning_end=closer)

    @functools.cached_property
    def _sample_chat(self) -> Chat | None:
        """A chat that shows how the model marks its reasoning, if it has a template that takes one."""
        try:
            return self._chat([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
        except ValueError:  # also transformers' error for a tokenizer without a template
            return None

    def _share_context(self, whole: list[int], budget: int, total: int | None) -> tuple[list[int], int]:
        """A prompt cut from the left, and how many tokens may follow it. `total` is a task's limit for both."""
        limit = self._context_limit
        if budget >= limit and total is None:
            raise InputError(
                f"A task asks for {budget} new tokens, which leaves no room for its prompt in a context of "
                f"{limit}. Lower it with --gen_kwargs max_gen_toks=N."
            )
        tokens = self._cut(whole, limit - (budget if budget < limit else 1))
        if total is not None:
            budget = max(total - len(tokens), 1)
        return tokens, min(budget, self.worker.startup.processor.max_length - len(tokens))

    def _fit(self, context: list[int], continuation: list[int]) -> Pair:
        """The last token is scored but never read, so one more than the limit fits."""
        limit = self._context_limit
        room = limit + 1 - len(continuation)
        if room < 1:
            raise InputError(f"A continuation has {len(continuation)} tokens, but the context holds {limit}.")
        return self._cut(context, room) or [self.prefix_token_id], continuation

    def _cut(self, context: list[int], room: int) -> list[int]:
        if len(context) > room and not self._cuts_contexts:
            raise InputError(
                f"A request's context has {len(context)} tokens, but only {room} fit beside its answer in "
                f"{self._context_limit}. Use fewer examples or a lower max_gen_toks, or add cut_contexts=True to "
                "--model_args to cut contexts from the left, as the harness's hf model does."
            )
        return context[-room:]

    def _report_truncation(self, count: int) -> None:
        if count:
            logger.warning("%d contexts were cut from the left, to fit %d tokens.", count, self.max_length)

    def _own(self, results: Iterator[tuple[int, T]], count: int, label: str, quiet: bool) -> Iterator[tuple[int, T]]:
        """Shows progress. Results answer rank 0's requests, and a rank that built fewer has no place for the rest."""
        shown = tracked(results, label, "requests", count, shown=not quiet and self.worker.group.rank == 0)
        return (result for result in shown if result[0] < count)
