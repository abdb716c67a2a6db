"""Prompt lookup by default: where it runs, that it changes no bit, and that it backs off."""

import dataclasses
import random

import pytest
import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model, tiny_variants
from optimum_gen.engine.speculative.default_lookup import DefaultLookup
from optimum_gen.engine.speculative.prompt_lookup import PromptLookup
from support.traffic import interrupted
from support.updating import changed

VOCABULARY = 6  # so few tokens that a text keeps repeating itself
LONG = SamplingParams(max_new_tokens=200, ignore_eos=True)
PROMPTS = [[1, 2, 3, 4, 5] * 4, [3, 1, 4, 1, 5], [2]]
OFF = {"prompt_lookup_num_tokens": 0}


class Processor:
    """Stands in for a generator's clock. A plain step takes 1, and each further column of a draft `per_column`."""

    def __init__(self, generator, per_column=0.0, capture=0.0):
        self.now, self.drafts_captured = 0.0, 0
        runner = generator.engine.runner
        generator.engine.proposer._clock = lambda: self.now
        launch = runner._launch

        def timed_launch(shape, *arguments):
            if shape.decodes:
                is_new = shape not in runner.programs
                self.now += 1 + per_column * (shape.query_len - 1) + (capture if is_new else 0)
                self.drafts_captured += is_new and shape.kind == "draft"
            return launch(shape, *arguments)

        runner._launch = timed_launch


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", vocab_size=VOCABULARY, max_position_embeddings=1024)


@pytest.mark.parametrize(
    "options",
    [
        OFF,
        {"use_hpu_graphs": False},
        {"habana_defaults": True, "use_hpu_graphs": True},
        {"max_graphs": 9},
        {"count_expert_load": True},
        {"batch_size": 8},
    ],
    ids=str,
)
def test_it_stays_off_without_a_word(model, options, caplog):
    assert Generator(model, device="cpu", **options).engine.scheduler.shapes.draft_tokens == 0
    assert not caplog.text


def test_a_hybrid_is_not_refused():
    generator = Generator(tiny_model("granitemoehybrid"), device="cpu")
    assert generator.engine.scheduler.shapes.draft_tokens == 0


def test_a_number_that_the_user_gives_is_kept(model):
    engine = Generator(model, device="cpu", prompt_lookup_num_tokens=3).engine
    assert engine.scheduler.shapes.draft_tokens == 3 and not isinstance(engine.proposer, DefaultLookup)


@pytest.mark.parametrize("cache", [{}, {"batch_size": 3, "page_size": 4, "cache_tokens": 160}], ids=["slots", "pages"])
def test_answers_keep_their_bits(model, cache):
    options = {"device": "cpu", "dtype": "bfloat16", **cache}
    plain, generator = Generator(model, **options, **OFF), Generator(model, **options)
    Processor(generator)
    for settings in (
        {"logprobs": True, "top_logprobs": 3},
        {"do_sample": True, "seed": 4, "temperature": 0.3, "top_p": 0.9},
        {"repetition_penalty": 1.1, "frequency_penalty": 0.01, "no_repeat_ngram_size": 12},
        {"allowed_token_ids": [1, 3, 4]},
    ):
        params, before = SamplingParams(max_new_tokens=60, ignore_eos=True, **settings), generator.session.stats()
        answers = [
            [dataclasses.replace(completion, cached_tokens=0) for completion in each.generate(PROMPTS, params)]
            for each in (generator, plain)
        ]
        assert answers[0] == answers[1]
        assert generator.session.stats().accepted > before.accepted, settings
    beams = SamplingParams(max_new_tokens=20, num_beams=2)
    assert generator.generate([[5, 5, 5]], beams) == plain.generate([[5, 5, 5]], beams)


def test_answers_keep_their_bits_through_preemption_a_sleep_and_an_update(model):
    options = {"device": "cpu", "dtype": "bfloat16", "batch_size": 2, "page_size": 4}
    generator, params = Generator(model, **options), dataclasses.replace(LONG, max_new_tokens=60)
    Processor(generator)
    intruder = generator.processor.request([1], dataclasses.replace(LONG, max_new_tokens=2))
    for weights in (model, changed(model)):
        generator.sleep()
        generator.update_weights(weights.state_dict())
        generator.wake()
        before = generator.session.stats()
        tokens = interrupted(generator.session, generator.processor.requests(PROMPTS, params), intruder)
        assert tokens == [each.token_ids for each in Generator(weights, **options, **OFF).generate(PROMPTS, params)]
        after = generator.session.stats()
        assert after.accepted > before.accepted and after.preempted > before.preempted and not after.pages_held


@pytest.mark.parametrize("edited_after", [30, 31, 32])
def test_a_change_to_the_cache_takes_effect_at_the_next_token(model, edited_after):
    params = SamplingParams(max_new_tokens=40, ignore_eos=True, allowed_token_ids=[1])
    plain, generator = Generator(model, device="cpu", **OFF), Generator(model, device="cpu")
    Processor(generator)

    def logits_of(each):
        logits = []
        for _ in each.steps(each.processor.requests(PROMPTS[:1], params)):
            logits += [token.logits for token in each.session.last_logits().values()]
            if len(logits) == edited_after:
                each.past_key_values[0][1].neg_()
        return torch.stack(logits)

    assert torch.equal(logits_of(generator), logits_of(plain))
    assert generator.session.stats().accepted > 0


def logits_of_each_token(generator):
    logits = []
    for _ in generator.steps(generator.processor.requests(PROMPTS[:1], dataclasses.replace(LONG, max_new_tokens=24))):
        logits += [each.logits for each in generator.session.last_logits().values()]
    return torch.stack(logits)


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_it_drafts_only_for_models_whose_logits_keep_their_bits(model_type, variant, monkeypatch):
    model = tiny_model(model_type, variant)
    generator = Generator(model, device="cpu", dtype="bfloat16")
    proposer = generator.engine.proposer
    if not isinstance(proposer, DefaultLookup):
        assert generator.engine.decoder.architecture.is_recurrent
        return
    monkeypatch.setattr(proposer, "propose", lambda *_: (1, {}))
    expected = logits_of_each_token(generator)
    if model_type in ("llama", "gpt2", "gemma4_text", "mixtral", "qwen3"):
        assert proposer._is_exact
    if model_type in ("bloom", "gpt_oss", "deepseek_v3"):  # by an exact GELU, and by sigmoids
        assert not proposer._is_exact
    if proposer._is_exact:
        tokens = expected.argmax(-1).tolist()

        def true_drafts(rooms, *_):
            return 8, {each: tokens[each.num_sampled :][:room] for each, room in rooms.items()}

        monkeypatch.setattr(proposer, "propose", true_drafts)
        assert torch.equal(logits_of_each_token(generator), expected)
        assert generator.session.stats().accepted > 0 or generator.engine.decoder.architecture.trained_length


def test_a_model_that_leaves_arithmetic_to_torch_gets_no_drafts():
    generator = Generator(tiny_model("bloom", vocab_size=VOCABULARY), device="cpu")
    Processor(generator)
    generator.generate(PROMPTS[:1], dataclasses.replace(LONG, max_new_tokens=40, allowed_token_ids=[1]))
    assert generator.session.stats().drafted == 0


def time_of(model, params, per_column, capture=0.0, **options):
    """Over that of plain steps, and the count of draft graphs."""
    generator = Generator(model, device="cpu", **options)
    processor = Processor(generator, per_column, capture)
    generator.generate([[1, 2, 3]] * len(params), params)
    return processor.now / (LONG.max_new_tokens - 1 + capture), processor.drafts_captured


REPEATS = dataclasses.replace(LONG, allowed_token_ids=[1])
RANDOM = dataclasses.replace(LONG, do_sample=True, temperature=100.0, seed=1)


def test_a_text_that_repeats_takes_less_time(model):
    assert time_of(model, [REPEATS], per_column=0.2, capture=15)[0] < 0.65


def test_it_backs_off_where_a_wider_step_costs_more_than_it_yields(model):
    assert time_of(model, [REPEATS], per_column=1.2)[0] < 1.04


def test_matches_by_chance_cause_no_capture(model):
    assert time_of(model, [RANDOM], per_column=0.2, capture=15) == (1, 0)


def test_a_batch_is_not_slowed_for_the_rows_that_repeat(model):
    assert time_of(model, [REPEATS] * 3 + [RANDOM], per_column=0.5, batch_size=4)[0] < 1.02


def test_drafts_are_judged_without_being_run():
    rng, doubts = random.Random(0), []
    for text in ([rng.randrange(VOCABULARY) for _ in range(100)], [1, 2, 3] * 33):
        lookup = PromptLookup([0])
        for length in range(1, len(text)):
            lookup.draft(text[:length], most=7)
        doubts.append(lookup.doubt)
    assert doubts[0] > 1.5 and doubts[1] < 0.5
