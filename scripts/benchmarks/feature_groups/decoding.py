"""Ways to choose tokens, through Python. Each is timed end to end, against greedy decoding of as many rows and tokens.

Scoring is set against reading the same tokens as prompts, which needs no logits. The adapters are random, of rank 16,
on every linear layer but the head, and the rows take four of them in turn. A schema is compiled before the clock
starts, and asks for more than the budget holds. The draft model is `--model` in int4, for SmolLM2-360M.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from optimum_gen import Generator, SamplingParams
from optimum_gen.loading.build import build_skeleton

from .._models import MEDIUM
from .._timing import PLAIN, Run, best_seconds
from .common import ROUNDS, Bench, Group, Row, Size

SIZES = (Size(1, 23, 60), Size(12, 75, 40))
SAMPLED = {"do_sample": True, "seed": 0, "temperature": 0.8}
BEAMS, ADAPTERS, ADAPTER_RANK, DRAFTED_TOKENS = 4, 4, 16, 96
FIELDS = {"name": {"type": "string"}, "year": {"type": "integer"}, "fame": {"enum": ["low", "high"]}}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 100}


def sampling(bench: Bench) -> Iterator[Row]:
    ways: dict[str, dict[str, Any]] = {
        "top-k": SAMPLED | {"top_k": 50},
        "top-p": SAMPLED | {"top_k": 0, "top_p": 0.9},
        "three penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        "no repeated 3-gram": {"no_repeat_ngram_size": 3},
    }
    return _against_greedy(bench, ways)


def logprobs(bench: Bench) -> Iterator[Row]:
    yield from _against_greedy(bench, {"5 log-probabilities": {"logprobs": True, "top_logprobs": 5}})
    for rows, length in ((1, 150), (12, 200)):
        generator, texts = bench.generator(rows), bench.prompts(rows, length)
        runs: dict[str, Run] = {
            "scoring": partial(generator.score, [(text[:1], text[1:]) for text in texts]),
            "a prompt": partial(generator.generate, texts, SamplingParams(max_new_tokens=1)),
        }
        yield from _rows(runs, "a prompt", f"{rows} x {length}", rows * length)


def constraints(bench: Bench) -> Iterator[Row]:
    schema = {"json_schema": SCHEMA, "ignore_eos": False}
    return _against_greedy(bench, {"JSON schema": schema, "JSON schema, sampled": schema | SAMPLED})


def beams(bench: Bench) -> Iterator[Row]:
    for size in (Size(1, 23, 60), Size(3, 300, 40)):
        prompts = bench.prompts(size.rows, size.prompt)
        # The beams share a prompt, so greedy decoding fills their other rows with prompts of one token.
        fillers = bench.prompts(size.rows * (BEAMS - 1), 1)
        runs = {
            f"{BEAMS} beams": _generating(bench.generator(size.rows), prompts, size.new, num_beams=BEAMS),
            "greedy": _generating(bench.generator(size.rows * BEAMS), prompts + fillers, size.new),
        }
        yield from _rows(runs, "greedy", str(size), size.rows * size.new)


def adapters(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        folders = {str(seed): _write_adapter(bench.model, Path(root, str(seed)), seed) for seed in range(ADAPTERS)}
        for size in SIZES:
            adapted = Generator.from_pretrained(bench.model, adapters=folders, batch_size=size.rows, **PLAIN)
            prompts, params = bench.prompts(size.rows, size.prompt), _params(size.new)
            own_params = [params.updated(adapter=str(row % ADAPTERS)) for row in range(size.rows)]
            runs: dict[str, Run] = {
                "LoRA adapters": partial(adapted.generate, prompts, own_params),
                "greedy": partial(bench.generator(size.rows).generate, prompts, params),
            }
            yield from _rows(runs, "greedy", str(size), size.rows * size.new)


def drafts(bench: Bench) -> Iterator[Row]:
    load = partial(Generator.from_pretrained, MEDIUM, max_length=512, **PLAIN)
    plain, drafting = load(), load(assistant_model=bench.model, assistant_quantize="int4")
    passage = plain.tokenizer.decode(bench.prompts(1, 300)[0])
    tasks = {"free writing": "Explain how a canal lock lifts a boat.", "rewriting": f"Copy out this text.\n\n{passage}"}
    for task, text in tasks.items():
        prompts = [plain.processor.encode_chat([{"role": "user", "content": text}])]
        runs = {
            "a draft model": _generating(drafting, prompts, DRAFTED_TOKENS),
            "greedy": _generating(plain, prompts, DRAFTED_TOKENS),
        }
        yield from _rows(runs, "greedy", task, DRAFTED_TOKENS)


GROUPS: dict[str, Group] = {each.__name__: each for each in (sampling, logprobs, constraints, beams, adapters, drafts)}


def _against_greedy(bench: Bench, ways: dict[str, dict[str, Any]]) -> Iterator[Row]:
    for size in SIZES:
        generator, prompts = bench.generator(size.rows), bench.prompts(size.rows, size.prompt)
        runs = {name: _generating(generator, prompts, size.new, **settings) for name, settings in ways.items()}
        runs["greedy"] = _generating(generator, prompts, size.new)
        yield from _rows(runs, "greedy", str(size), size.rows * size.new)


def _rows(runs: Mapping[str, Run], reference: str, size: str, tokens: int) -> Iterator[Row]:
    """The first round builds the graphs, so there is one more."""
    best = best_seconds(runs, ROUNDS + 1)
    for name, seconds in best.items():
        if name != reference:
            yield Row(f"{name}, {size}", tokens / seconds, best[reference] / seconds, reference)


def _params(new_tokens: int, **settings: Any) -> SamplingParams:
    settings.setdefault("ignore_eos", True)
    return SamplingParams(max_new_tokens=new_tokens, **settings)


def _generating(generator: Generator, prompts: list[list[int]], new_tokens: int, **settings: Any) -> Run:
    params = _params(new_tokens, **settings)

    def run() -> None:
        if any(len(each.token_ids) != new_tokens for each in generator.generate(prompts, params)):
            raise RuntimeError(f"A text ended before its budget, with {settings}.")

    return run


def _write_adapter(model: str, folder: Path, seed: int) -> Path:
    skeleton, _ = build_skeleton(AutoConfig.from_pretrained(model))
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    tensors = {}
    for path, module in skeleton.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not skeleton.get_output_embeddings():
            tensors[f"base_model.model.{path}.lora_A.weight"] = 0.02 * noise(ADAPTER_RANK, module.in_features)
            tensors[f"base_model.model.{path}.lora_B.weight"] = 0.02 * noise(module.out_features, ADAPTER_RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": 2 * ADAPTER_RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
