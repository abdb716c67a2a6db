"""A draft model changes the number of steps, and nothing else."""

import copy
import re

import pytest
import torch

from optimum_gen import InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import ascii_tokenizer, tiny_model
from optimum_gen.engine.engine_loop import EngineLoop
from optimum_gen.server.metrics import Metrics
from support.adapters import check_mixed, mixed_job, with_adapters
from support.checker import TOLERANCE, check_generator, plain_logits, random_prompts
from support.checkpoints import byte_tokenizer, save_tiny
from support.constrained import PROMPT, SCHEMAS, hot, model_and_tokenizer
from support.drafts import CONSTANT, pair, record_drafts
from support.plain import Generator
from support.traffic import mixed_traffic

PROMPTS = random_prompts([30, 9, 17, 1], 6)
GREEDY = SamplingParams(max_new_tokens=24, ignore_eos=True)
TIGHT = {"batch_size": 4, "page_size": 4, "cache_tokens": 72, "prefill_chunk": 8}


@pytest.mark.parametrize(
    "options", [{"batch_size": 2, "bucket_size": 8}, {"batch_size": 3, "use_hpu_graphs": True}, TIGHT], ids=str
)
def test_both_models_logits_are_those_of_transformers(options):
    model, draft = pair()
    generator = Generator(model, assistant_model=draft, num_assistant_tokens=3, **CONSTANT, **options)
    drafts = record_drafts(generator)
    check_generator(generator, model, calls=[((30, 9, 17), 14), ((30, 5), 40)])
    for text, _, logits in drafts():
        torch.testing.assert_close(logits, plain_logits(draft, text, [0])[0], atol=TOLERANCE, rtol=0)
    assert 0.3 < generator.session.stats().acceptance_rate < 1


@pytest.mark.parametrize("options", [TIGHT, TIGHT | {"use_hpu_graphs": True}, {"batch_size": 3}], ids=str)
def test_mixed_traffic_gets_the_same_answers_and_leaks_no_page(options):
    model, draft = pair()
    expected_tokens, expected_numbers = mixed_traffic(Generator(model, batch_size=4))
    generator = Generator(model, assistant_model=draft, **CONSTANT, **options)
    assert mixed_traffic(generator) == (expected_tokens, pytest.approx(expected_numbers, abs=TOLERANCE))
    stats, pages = generator.session.stats(), generator.engine.proposer._pages
    assert stats.accepted and bool(stats.preempted) == ("page_size" in options) and pages.available == pages.count


def test_its_pages_move_to_the_front_of_its_own_pool_on_a_card(monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    test_both_models_logits_are_those_of_transformers(TIGHT | {"cache_tokens": 400})
    test_mixed_traffic_gets_the_same_answers_and_leaks_no_page(TIGHT)


def test_a_twin_is_always_right_whatever_the_settings(caplog):
    """So a draft has the model's noise, penalties, biases, bans and grammar."""
    model, tokenizer = model_and_tokenizer()
    free = {"max_new_tokens": 20, "ignore_eos": True}
    each = [hot(1, top_p=0.8, **free), hot(2, repetition_penalty=9.0, **free), hot(3, bad_words=["a", "b"], **free)]
    each += [hot(4, frequency_penalty=2.0, logit_bias={9: 9}, **free), hot(5, regex="[a-z]{30}", max_new_tokens=20)]
    generator = Generator(model, tokenizer, batch_size=5, assistant_model=model, **CONSTANT)
    assert generator.generate([PROMPT] * 5, each) == Generator(model, tokenizer).generate([PROMPT] * 5, each)
    stats = generator.session.stats()
    assert stats.accepted == stats.drafted > 60
    assert "slow this run down" in caplog.text
    each = [hot(seed, json_schema=schema) for seed, schema in enumerate(SCHEMAS[1:4])]
    assert generator.generate([PROMPT] * 3, each) == Generator(model, tokenizer).generate([PROMPT] * 3, each)


def test_a_stream_goes_on_while_the_draft_model_reads_and_metrics_count_the_drafts():
    model, draft = pair(vocab_size=131)
    generator = Generator(model, ascii_tokenizer(), assistant_model=draft, page_size=4, prefill_chunk=8, **CONSTANT)
    metrics, [prompt], steps = Metrics("tiny"), random_prompts([30]), []
    metrics.watch(EngineLoop(generator.session))
    tokens = []
    for outputs in generator.steps([generator.processor.request(prompt, GREEDY, streams=True)]):
        tokens += [token for _, output in outputs for token in output.token_ids]
        if tokens:
            steps.append(generator.session.stats().drafted)
    assert tokens == Generator(model).generate([prompt], GREEDY)[0].token_ids
    assert steps.count(0) == 30 // 3, "it reads 4 tokens a step, while the text grows by one"
    rate = metrics.registry.get_sample_value("optimum_gen_draft_acceptance")
    assert 0 < rate == metrics.registry.get_sample_value("optimum_gen_accepted_tokens_total") / steps[-1]


def test_adapters_apply_to_the_model_alone():
    model, draft = pair(vocab_size=131)
    generator, references = with_adapters(model, assistant_model=draft, page_size=4, **CONSTANT)
    check_mixed(generator, references, mixed_job(references, new_tokens=9))
    assert generator.session.stats().accepted


def test_the_draft_model_reads_a_shared_prefix_once():
    model, draft = pair()
    generator, read = Generator(model, assistant_model=draft, page_size=4, **CONSTANT), []
    draft_embedding = generator.engine.proposer.decoder.model.model.embed_tokens
    draft_embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    for salt, is_read in ((None, True), (None, False), ("other", True)):
        read.clear()
        generator.generate(PROMPTS[:1], SamplingParams(max_new_tokens=4, ignore_eos=True, cache_salt=salt))
        assert (sum(read) >= len(PROMPTS[0])) == is_read


@pytest.mark.parametrize("ids", [(6, 9), (9, 6)], ids=str)
def test_vocabularies_may_be_padded_differently(ids):
    model, draft = (copy.deepcopy(each) for each in pair(vocab_size=9))
    for each, count in zip((model, draft), ids, strict=True):
        each.resize_token_embeddings(count)
    each = [GREEDY, hot(0, max_new_tokens=24, logit_bias={ids[0] - 1: 1.0})]
    generator = Generator(model, batch_size=2, assistant_model=draft, **CONSTANT)
    prompts = random_prompts([9, 5], ids[0])
    assert generator.generate(prompts, each) == Generator(model).generate(prompts, each)
    assert generator.session.stats().accepted


def test_drafting_ends_where_the_draft_models_context_does():
    model, _ = pair()
    draft = tiny_model("gpt2", vocab_size=6, max_position_embeddings=20)  # it has no embedding for further positions
    generator = Generator(model, batch_size=2, assistant_model=draft, **CONSTANT)
    drafts = record_drafts(generator)
    assert generator.generate(PROMPTS, GREEDY) == Generator(model).generate(PROMPTS, GREEDY)
    assert max(len(text) for text, *_ in drafts()) == 20


def test_a_draft_model_that_gives_nan_fails_no_request():
    model, draft = pair()
    draft = copy.deepcopy(draft)
    draft.model.embed_tokens.weight[3] = torch.nan
    generator = Generator(model, assistant_model=draft, **CONSTANT, **TIGHT)
    assert generator.generate(PROMPTS, GREEDY) == Generator(model).generate(PROMPTS, GREEDY)


def test_drafting_backs_off_and_comes_back():
    model, draft = pair(layers=8, sway=0.02, vocab_size=131)
    generator = Generator(model, assistant_model=copy.deepcopy(draft))
    head, params = generator.engine.proposer.decoder.model.lm_head.weight, hot(0, max_new_tokens=150, ignore_eos=True)
    counts = []
    for seed in range(3):
        before = generator.session.stats()
        generator.generate(random_prompts([8], seed=seed), params.updated(temperature=0.3, seed=seed))
        after = generator.session.stats()
        counts.append((after.decode_steps - before.decode_steps, after.drafted - before.drafted))
        head.neg_()  # its best token becomes its worst, and then its best again
    (good_steps, _), (bad_steps, bad_drafts), (steps_again, _) = counts
    assert good_steps < 40 and bad_steps > 140 and bad_drafts < 50 and steps_again < 100, counts


def test_the_command_takes_optimum_habanas_flag(tmp_path, capsys):
    save_tiny(tmp_path / "model", num_hidden_layers=3, intermediate_size=128)
    line = ["generate", str(tmp_path / "model"), "--max_new_tokens", "12", "--n_iterations", "1", "--warmup", "0"]
    line += ["--assistant_model", str(tmp_path / "model"), "--assistant_quantize", "int8", "--verify"]
    assert main([*line, "--num_assistant_tokens", "2", "--num_assistant_tokens_schedule", "constant"]) == 0
    assert re.search(
        r"Draft tokens accepted.* [1-9] of \d+ \(\d+%\).*no token differs", capsys.readouterr().out, re.DOTALL
    )
    assert main(["plan", str(tmp_path / "model"), "--assistant_model", str(tmp_path / "model"), "--verbose"]) == 0
    assert "for drafting: decode 1 x 1" in capsys.readouterr().out


def test_a_draft_model_must_have_the_models_tokens(tmp_path):
    model = save_tiny(tmp_path, vocab_size=300)
    Generator(model, byte_tokenizer(), assistant_model=tmp_path)
    renamed = byte_tokenizer()
    renamed.add_special_tokens({"additional_special_tokens": ["<think>"]})
    Generator(model, renamed, assistant_model=tmp_path)
    for tokenizer in (ascii_tokenizer(), byte_tokenizer(["word"])):
        with pytest.raises(InputError, match=r"assistant_model: It has another tokenizer .* token \d+ is"):
            Generator(model, tokenizer, assistant_model=tmp_path)
    with pytest.raises(InputError, match="131 token ids and the model 300"):
        Generator(model, byte_tokenizer(), assistant_model=tiny_model("llama"))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama", {"assistant_model": "qwen3_next"}, "assistant_model: The recurrent state of qwen3_next"),
        ("qwen3_next", {"assistant_model": "llama"}, "assistant_model cannot draft for qwen3_next"),
        ("qwen3_next", {"use_mtp": True}, "use_mtp cannot draft for qwen3_next"),
        ("llama", {"use_mtp": True}, "this llama model has none"),
        ("deepseek_v3", {"use_mtp": True}, r"the model holds none \(no model.layers.2"),
        ("llama", {"assistant_model": "llama", "prompt_lookup_num_tokens": 2}, "Give one"),
        ("llama", {"assistant_model": 7}, "must be a name, a folder or"),
        ("llama", {"assistant_quantize": "int4"}, "needs assistant_model"),
        ("llama", {"num_assistant_tokens": 3}, "need assistant_model or use_mtp"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, options, message):
    if isinstance(name := options.get("assistant_model"), str):
        options = options | {"assistant_model": tiny_model(name)}
    with pytest.raises(InputError, match=message):
        Generator(tiny_model(model), **options)
