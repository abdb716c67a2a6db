"""What the self-check does on a device. A trial returns its differences from the CPU, or raises `Mismatch`.

On several ranks a trial must finish its device work before it judges, or one rank would leave the others waiting.
"""

import gc
import importlib.util
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optimum_gen.diagnostics import quantized
from optimum_gen.diagnostics.tiny import ascii_tokenizer, tiny_config, tiny_model
from optimum_gen.diagnostics.verify import record_logits, reference_logits
from optimum_gen.errors import GenerationError
from optimum_gen.generator import Generator
from optimum_gen.loading.source import Source
from optimum_gen.model import registry
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.params import SamplingParams
from optimum_gen.results import Completion
from optimum_gen.startup.local import open_run

CALLS = (((13, 5, 14), 5), ((9, 12), 4))  # prompt lengths and new tokens: a refill, then a second call
SAMPLING: dict[str, Any] = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}
LONG_PROMPT = 1100  # more than one tile of a fused kernel
LARGE_VOCABULARY = 2**17
# For the first new token, each seed gives some token id a uniform number below 2**-25, where 1 - u rounds to 1.
RARE_SEEDS = (308, 616, 1076, 1197)


class Mismatch(Exception):
    """The device ran, and gave another answer than the CPU."""


def parallel_strategy() -> str:
    """DeepSpeed's all-reduce where there is one, since runs use that by default."""
    return "none" if importlib.util.find_spec("deepspeed") else "tp"


@dataclass(frozen=True)
class Bench:
    """A model, and how one path runs it. QUANT_CONFIG has no say."""

    model: Any
    options: dict[str, Any]
    tokenizer: Any = None
    folder: str | None = None  # of a quantized checkpoint that runs in place of `model`, its dequantized form

    def generator(self, **options: Any) -> Generator:
        usual: dict[str, Any] = {"batch_size": 2, "quant_config": "", "parallel_strategy": parallel_strategy()}
        usual |= {"dtype": "float32", "use_hpu_graphs": False}  # each path names what it turns on
        usual["prompt_lookup_num_tokens"] = 0
        if self.folder is not None:
            generator = Generator.from_pretrained(self.folder, **usual | self.options | options)
        else:
            generator = Generator(self.model, self.tokenizer, **usual | self.options | options)
        if failures := generator.device.failed_operators():  # plain ops would now give the right answer
            raise Mismatch("; ".join(f"{name} {fault}" for name, fault in failures.items()))
        return generator

    def on_cpu(self) -> Generator:
        """Plain settings, and the whole model in this process, whatever other ranks there are."""
        options = Options(device="cpu", quant_config="", use_hpu_graphs=False, dtype="float32")
        return Generator.from_startup(open_run(options, self.model, self.tokenizer, group=Group()))

    def prompts(self, lengths: Iterable[int]) -> list[list[int]]:
        """They never hold the last token id."""
        random, ids = torch.Generator(), self.model.config.vocab_size - 1
        return [torch.randint(ids, (length,), generator=random.manual_seed(length)).tolist() for length in lengths]


def logits(bench: Bench) -> Tensor:
    generator = bench.generator()
    return _compare(bench, [run for call in CALLS for run in _record(bench, generator, *call)])


def quantized_logits(layout: str, model_type: str, bench: Bench, **fields: Any) -> Tensor:
    config = tiny_config(model_type, **quantized.WIDTHS | fields, head_dim=64, tie_word_embeddings=False)
    with tempfile.TemporaryDirectory() as folder:
        quantized.write_random(Path(folder), layout, config)
        bench = Bench(Source.from_pretrained(folder).load_plain_model(), bench.options, folder=folder)
        return _compare(bench, _record(bench, bench.generator(), (9, 12), 4))


def sampled_logits(bench: Bench) -> Tensor:
    generator = bench.generator()
    runs = [run for call in CALLS for run in _record(bench, generator, *call, **SAMPLING)]
    each = [_params(len(tokens), **SAMPLING) for _, tokens, _ in runs]
    on_cpu = bench.on_cpu().generate([prompt for prompt, _, _ in runs], each)
    if [completion.token_ids for completion in on_cpu] != [tokens for _, tokens, _ in runs]:
        raise Mismatch("the same seed drew other tokens than on the CPU")
    return _compare(bench, runs, is_greedy=False)


def long_prompt(bench: Bench) -> Tensor:
    config = bench.model.config
    architecture = registry.find_family(config.model_type).architecture(config)
    # transformers' model would remember a text that took its RoPE past the trained length.
    trained = [kind.rope.trained_length for kind in architecture.layers if kind.rope and kind.rope.trained_length]
    length = min(LONG_PROMPT, architecture.context_length, *trained)
    return _compare(bench, _record(bench, bench.generator(), (length - 3, length // 2), 3))


def shared_pages(bench: Bench) -> Tensor:
    """Two texts share a page and a half of an earlier one, and then outgrow a pool of five pages."""
    size = bench.options["page_size"]
    generator, [first] = bench.generator(cache_tokens=5 * size), bench.prompts((2 * size,))
    branches = [first[: size + size // 2] + tail for tail in bench.prompts((2, 3))]
    runs = []
    for prompts, new_tokens in (([first], 2), (branches, size + size // 2 + 1)):
        runs += _runs(generator, prompts, _params(new_tokens))
    return _compare(bench, runs)


def moved_pages(bench: Bench) -> Tensor:
    """A finished text's pages fill the front of the pool, so those of two later ones must be swapped there."""
    size = bench.options["page_size"]
    generator, (first, second) = bench.generator(cache_tokens=24 * size), bench.prompts((9 * size, 2 * size + 1))
    runs = _runs(generator, [first], _params(2))
    return _compare(bench, runs + _runs(generator, [second, second[:-1] + first[:3]], _params(size)))


def gathered_pages(bench: Bench) -> Tensor:
    """The beams of four prompts share more than two whole sequences' pages, so each row's are gathered."""
    size = bench.options["page_size"]
    prompts = bench.prompts(range(7 * size, 7 * size + 4))
    generator = bench.generator(batch_size=4, max_length=9 * size)
    return _same_as_cpu(bench, generator, prompts, [_params(size + 4, num_beams=2, logprobs=True)] * 4)


def dropped_graphs(bench: Bench) -> Tensor:
    """One generator's graphs die between another's replays. That one then outgrows its cache, and captures anew."""
    doomed, survivor = bench.generator(), bench.generator()
    runs = _record(bench, doomed, (5,), 3) + _record(bench, survivor, (6,), 3)
    del doomed
    gc.collect()
    return _compare(bench, runs + _record(bench, survivor, (7,), 3) + _record(bench, survivor, (62,), 4))


def updated_weights(bench: Bench) -> Tensor:
    """Graphs that were captured on other weights must read the new ones, and work again after a sleep."""
    generator = bench.generator()
    generator.update_weights({name: weight.flip(-1) for name, weight in bench.model.named_parameters()})
    _record(bench, generator, (5, 7), 3)
    generator.update_weights(dict(bench.model.named_parameters()))
    runs = _record(bench, generator, (5, 7), 3)
    generator.sleep()
    generator.wake()
    return _compare(bench, runs + _record(bench, generator, (6, 7), 3))


def unread_steps(bench: Bench) -> Tensor:
    """Nothing reads the logits here, so the host sends several steps' inputs ahead of the device."""
    generator, prompts = bench.generator(), bench.prompts((5, 7))
    greedy = generator.generate(prompts, _params(26))
    _same_as_cpu(bench, generator, prompts[:1], [_params(18, do_sample=True, logprobs=True)])
    # While the third prompt waits for a row, tokens come back by downloads that do not block.
    _same_as_cpu(bench, generator, bench.prompts((5, 7, 6)), [_params(6, do_sample=True, logprobs=True)] * 3)
    return _shortfalls(bench, [(each.prompt_token_ids, each.token_ids) for each in greedy])


def every_setting(bench: Bench) -> Tensor:
    """The sampler's, the drafter's and the scorer's ops, on integers and booleans as well as on floats."""
    config = bench.model.config
    drafts = 0 if registry.find_family(config.model_type).architecture(config).is_recurrent else 2
    generator, prompts = bench.generator(prompt_lookup_num_tokens=drafts), [each * 2 for each in bench.prompts((3, 4))]
    filters = _params(4, do_sample=True, temperature=0.8, top_k=0, top_p=0.8, min_p=0.02, logprobs=True)
    likeliest = int(reference_logits(bench.model, prompts[1], [0]).argmax())
    bans = _params(4, bad_words=[[likeliest]], min_new_tokens=2, repetition_penalty=1.3, logprobs=True)
    pairs = [(prompts[0], prompts[1])]
    [score], [expected] = generator.score(pairs), bench.on_cpu().score(pairs)
    scoring = torch.tensor(score.token_logprobs) - torch.tensor(expected.token_logprobs)
    return torch.cat((scoring.abs(), _same_as_cpu(bench, generator, prompts, [filters, bans])))


def beams(bench: Bench) -> Tensor:
    params = _params(4, num_beams=2, num_return_sequences=2, logprobs=True)
    return _same_as_cpu(bench, bench.generator(), bench.prompts((5, 7)), [params] * 2)


def masks_and_penalties(model_type: str, bench: Bench) -> Tensor:
    """Greedy, and then sampled. `?` and `_` have the sign bits of their words in a packed mask."""
    bench = Bench(tiny_model(model_type), bench.options, ascii_tokenizer())
    generator, prompts, differences = bench.generator(), bench.prompts((5, 7)), []
    for do_sample in (False, True):
        masked = SamplingParams(regex=r"[?_]{2}[0-9a-z]{3}", do_sample=do_sample, seed=0, logprobs=True)
        penalties: dict[str, Any] = {"presence_penalty": 1.0, "frequency_penalty": 2.0, "logit_bias": {7: 12.0}}
        differences.append(_same_as_cpu(bench, generator, prompts, [masked, _params(8, logprobs=True, **penalties)]))
    return torch.cat(differences)


def large_vocabulary(model_type: str, bench: Bench) -> Tensor:
    """Noise that is infinite for the rarest uniform numbers would win these draws, or make a filtered token NaN."""
    bench = Bench(tiny_model(model_type, vocab_size=LARGE_VOCABULARY, hidden_size=16), bench.options)
    kinds: list[dict[str, Any]] = [{"top_k": 0, "temperature": 0.1}, {"top_k": 5}, {"top_k": 0, "top_p": 0.5}, {}]
    each = [
        _params(2, do_sample=True, logprobs=True, seed=seed, **kind)
        for seed, kind in zip(RARE_SEEDS, kinds, strict=True)
    ]
    return _same_as_cpu(bench, bench.generator(), bench.prompts((3, 4, 5, 6)), each)


def nan_in_one_row(model_type: str, bench: Bench) -> Tensor:
    """A prompt's NaN must fail that prompt, and reach neither the row beside it nor the next prompt in its slot."""
    bench = Bench(tiny_model(model_type, tie_word_embeddings=False), bench.options)
    bench.model.get_input_embeddings().weight[-1] = torch.nan
    bench.model.get_output_embeddings().weight[-1] = 0  # so that no row picks that token
    generator, prompts = bench.generator(), bench.prompts((14, 12, 5))
    prompts[0][1] = bench.model.config.vocab_size - 1
    try:
        spoilt, *healthy = generator.generate(prompts, [_params(2), _params(12), _params(4)])
    except GenerationError as error:
        spoilt, *healthy = error.completions
    if spoilt is not None:
        raise Mismatch("NaN logits went unnoticed, and gave tokens")
    if [each and len(each.token_ids) for each in healthy] != [12, 4]:
        raise Mismatch("one row's NaN ended another row")
    return _shortfalls(bench, [(each.prompt_token_ids, each.token_ids) for each in healthy])


def collectives(bench: Bench) -> Tensor:
    """A model's ranks agree even without a broadcast. Here they differ, and new values enter each replay."""
    generator = bench.generator()
    device, group = generator.device, generator.group

    def step(values: Tensor) -> Tensor:
        shared = values * 2
        group.broadcast(shared)
        total = shared + values
        group.all_reduce(total)
        return total + 1

    graph = device.capture(step) if device.should_capture(is_decode=True) else step
    values = torch.zeros(4, 64, device=device.torch_device)
    differences, ramp = [], torch.arange(256.0).view(4, 64)
    for turn in range(3):
        values.copy_(ramp + turn + group.rank)
        expected = 3 * group.size * (ramp + turn) + sum(range(group.size)) + 1
        differences.append((graph(values).cpu() - expected).abs().amax(-1))
    return torch.cat(differences)


Run = tuple[list[int], list[int], Tensor]  # a prompt, its new tokens and their logits


def _params(new_tokens: int, seed: int = 0, **settings: Any) -> SamplingParams:
    return SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, seed=seed, **settings)


def _record(bench: Bench, generator: Generator, lengths: Iterable[int], new_tokens: int, **settings: Any) -> list[Run]:
    return _runs(generator, bench.prompts(lengths), _params(new_tokens, **settings))


def _runs(generator: Generator, prompts: list[list[int]], params: SamplingParams) -> list[Run]:
    recordings = record_logits(generator, generator.processor.requests(prompts, params))
    return [(completion.prompt_token_ids, completion.token_ids, logits) for completion, logits in recordings]


def _compare(bench: Bench, runs: list[Run], is_greedy: bool = True) -> Tensor:
    """The largest difference in each token's logits."""
    if is_greedy and any((rows[range(len(tokens)), tokens] < rows.amax(-1)).any() for _, tokens, rows in runs):
        raise Mismatch("the device did not pick the likeliest token")
    gaps = [rows - reference_logits(bench.model, prompt, tokens) for prompt, tokens, rows in runs]
    return torch.cat(gaps).abs().amax(-1)


def _shortfalls(bench: Bench, texts: list[tuple[list[int], list[int]]]) -> Tensor:
    """How far each greedy token lies below transformers' best, which forgives a near tie."""
    references = [(reference_logits(bench.model, prompt, tokens), tokens) for prompt, tokens in texts]
    return torch.cat([rows.amax(-1) - rows[range(len(tokens)), tokens] for rows, tokens in references])


def _same_as_cpu(bench: Bench, generator: Generator, prompts: list[list[int]], each: list[SamplingParams]) -> Tensor:
    """The differences in log-probability, of tokens that must be the same."""
    ours, theirs = generator.generate(prompts, each), bench.on_cpu().generate(prompts, each)
    if [completion.token_ids for completion in ours] != [completion.token_ids for completion in theirs]:
        raise Mismatch("the same settings gave other tokens than on the CPU")
    return (_logprobs(ours) - _logprobs(theirs)).abs()


def _logprobs(completions: list[Completion]) -> Tensor:
    return torch.tensor([value for each in completions for value in each.logprobs or ()])
