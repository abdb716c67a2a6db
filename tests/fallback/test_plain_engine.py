"""Models without a family, against transformers."""

import functools
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, dynamic_module_utils

from optimum_gen import InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import DIMENSIONS
from optimum_gen.diagnostics.verify import record_logits, reference_logits
from optimum_gen.model import registry
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.build import build
from optimum_gen.startup.local import open_run
from support.checker import plain_greedy, random_prompts, tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator

pytestmark = pytest.mark.usefixtures("no_thread_is_left")

TOKENIZER = byte_tokenizer()
FIELDS = {
    "helium": {"head_dim": 8},
    "biogpt": {},
    "mamba": {"state_size": 4},
}
PROMPTS = random_prompts((7, 1, 12))
SIX = SamplingParams(max_new_tokens=6, ignore_eos=True)


@pytest.fixture
def no_thread_is_left():
    yield
    assert "plain generate" not in [thread.name for thread in threading.enumerate()]


@functools.cache
def other_model(model_type):
    assert model_type not in registry.model_types()
    torch.manual_seed(0)
    fields = {**DIMENSIONS, "vocab_size": len(TOKENIZER), "initializer_range": 0.3, **FIELDS[model_type]}
    config = AutoConfig.for_model(model_type, **fields, tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(model_type, folder):
    other_model(model_type).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def pair(monkeypatch):
    """One model through its family, and as if it had none."""
    model = tiny_model("llama", vocab_size=len(TOKENIZER))
    with_family = Generator(model, TOKENIZER, device="cpu")
    monkeypatch.setattr(registry, "model_types", list)
    return with_family, Generator(model, TOKENIZER, device="cpu")


@pytest.mark.parametrize("model_type", FIELDS)
def test_logits_equal_transformers(model_type, tmp_path, caplog):
    generator = Generator.from_pretrained(save(model_type, tmp_path), device="cpu")
    assert "through plain transformers" in caplog.text and "without a cache" not in caplog.text
    requests = generator.processor.requests(PROMPTS, SIX)
    for completion, logits in record_logits(generator, requests):
        assert completion.token_ids == logits.argmax(-1).tolist() and len(logits) == 6
        expected = reference_logits(other_model(model_type), completion.prompt_token_ids, completion.token_ids)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert "optimum.habana" not in sys.modules


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "seed": 3, "top_p": 0.9, "temperature": 1.3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "min_new_tokens": 3, "logprobs": True, "top_logprobs": 2},
        {"no_repeat_ngram_size": 1, "bad_words": ["a", "e"]},
        {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.2},
    ],
)
def test_decoding_is_that_of_the_engine(pair, settings):
    expected, got = (each.generate(PROMPTS, SamplingParams(max_new_tokens=8, **settings)) for each in pair)
    for theirs, ours in zip(expected, got, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert (ours.logprobs or []) == pytest.approx(theirs.logprobs or [], abs=1e-4)


def test_scores_are_those_of_the_engine(pair):
    long, short = random_prompts((140, 3), seed=1)
    pairs = [(PROMPTS[0], long), (PROMPTS[0], short), (PROMPTS[1], short)]
    for theirs, ours in zip(*(each.score(pairs) for each in pair), strict=True):
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=1e-4)


def test_a_stream_is_live_and_can_be_left(pair):
    generator, params = pair[1], SamplingParams(max_new_tokens=40, ignore_eos=True)
    [whole] = generator.generate(["Hello"], params)
    assert "".join(generator.stream("Hello", params)) == whole.text
    steps, stream = generator.engine.decode_steps, generator.stream("Hello", params)
    assert whole.text.startswith(next(stream)) and generator.engine.decode_steps < steps + 20
    stream.close()
    end = whole.text[5:7]
    [cut] = generator.generate(["Hello"], SamplingParams(max_new_tokens=40, ignore_eos=True, end_strings=[end]))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(end)[0], "end_string")


def test_a_failed_step_leaves_the_engine_usable(pair):
    generator = pair[1]
    with generator.model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generator.generate(PROMPTS, SIX)
    assert generator.generate(PROMPTS, SIX) == pair[0].generate(PROMPTS, SIX)


def test_the_generation_config_acts_once_and_stays(tmp_path):
    model, folder = other_model("helium"), save("helium", tmp_path)
    stop = plain_greedy(model, PROMPTS[0], 3)[-1]
    settings = {"repetition_penalty": 1.4, "eos_token_id": stop}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    generator = Generator.from_pretrained(folder, device="cpu")
    [completion] = generator.generate(PROMPTS[:1], SamplingParams(max_new_tokens=12, min_new_tokens=8))
    ids = torch.tensor(PROMPTS[:1])
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, min_new_tokens=8, **settings)
    assert completion.token_ids == expected[0, ids.shape[1] :].tolist()
    assert generator.model.generation_config.repetition_penalty == 1.4


def test_the_command_names_the_flags_that_cannot_apply(tmp_path, capsys):
    flags = "--device cpu --bucket_size 8 --batch_size 2 --max_new_tokens 3 --warmup 1 --n_iterations 1 --verify"
    assert main(["generate", save("helium", tmp_path), *flags.split(), "--show_graphs_count"]) == 0
    printed = capsys.readouterr()
    assert "for lack of a family: --batch_size --bucket_size\n" in printed.err
    assert printed.out.count("no token differs, of 3") == 2


def test_several_ranks_and_missing_weights_are_refused(tmp_path):
    group = Group()
    group.size = 2
    with pytest.raises(InputError, match="cannot be split across ranks"):
        build(open_run(Options(device="cpu"), other_model("helium"), group=group))
    folder, tensors = save("helium", tmp_path), other_model("helium").state_dict()
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 of the weights .* model\.norm\.weight"):
        Generator.from_pretrained(folder, device="cpu")


def test_remote_code_needs_trust_and_runs_though_its_cache_is_broken(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that sys.path is restored
    folder, torch_random = tmp_path / "remote", torch.Generator().manual_seed(0)
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("tiny_remote.py"), folder)
    classes = {"AutoConfig": "tiny_remote.RunningSumConfig", "AutoModelForCausalLM": "tiny_remote.RunningSum"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "running_sum", "vocab_size": 131, "auto_map": classes})
    )
    embedding, head = torch.randn(2, 131, 16, generator=torch_random)
    tensors = {"embedding.weight": embedding.clone(), "head.weight": head.clone(), "head.bias": torch.zeros(131)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    with pytest.raises(InputError, match="pass --trust_remote_code"):
        Generator.from_pretrained(folder, device="cpu")
    assert not (tmp_path / "modules").exists()
    [completion] = Generator.from_pretrained(folder, device="cpu", trust_remote_code=True).generate(PROMPTS[:1], SIX)
    assert "without a cache" in caplog.text
    text = list(PROMPTS[0])
    for _ in range(6):
        text.append(int((head @ torch.sin(embedding[text].sum(0))).argmax()))
    assert PROMPTS[0] + completion.token_ids == text
