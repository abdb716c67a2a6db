"""Updates and sleep on the stand-in, in a child process, in lazy mode and in eager mode."""

import copy
import gc
import itertools
import os
import tempfile
from pathlib import Path
from unittest import mock

import habana_frameworks.torch.core  # noqa: F401
import pytest
import torch
from gaudi_standin import memory, settings, stats

from optimum_gen import Generator, InputError
from optimum_gen.devices import overwriting
from optimum_gen.devices.hpu import clearances, operators
from optimum_gen.devices.hpu.expert_operators import PairedExpert
from optimum_gen.diagnostics import self_check
from support import pooling
from support.adapters import write_adapter
from support.drafts import CONSTANT
from support.updating import answers, changed, old_and_new, variants_of

CARD = {"device": "hpu", "use_hpu_graphs": True, "batch_size": 2}
PAGES = {"page_size": 8, "cache_tokens": 128}


def check_on_card(old, new, **options):
    """Steps replay as they were, and no weight is written through a view. Returns the generator."""
    generator = Generator(old, **CARD | options)
    before = answers(generator)
    with stats.counting() as updating:
        generator.update_weights(new.state_dict())
    assert updating["graphs"] == updating["view_writes"] == updating["cpu_fallbacks"] == 0
    with stats.counting() as generating:
        after = answers(generator)
    assert generating["graphs"] == generating["compilations"] == 0
    assert after == answers(Generator(new, **CARD | options)) != before
    return generator


def family_case(model_type, variant):
    return lambda: check_on_card(*old_and_new.__wrapped__(model_type, variant), dtype="bfloat16")


for name, variant in variants_of(os.environ.get("FAMILIES")):
    globals()[f"case_{name}_{variant}"] = family_case(name, variant)


def case_joined_projections_and_a_tied_head_with_pages():
    generator = check_on_card(*old_and_new("qwen2", tie_word_embeddings=True), **PAGES)
    assert hasattr(generator.model.model.layers[0].self_attn.k_proj, "shared_product")


def case_paired_experts():
    with mock.patch.object(clearances, "uncleared", return_value=set()):
        generator = check_on_card(*old_and_new("gpt_oss"))
    assert isinstance(generator.model.model.layers[0].mlp.experts[0], PairedExpert)


def case_stacked_experts():
    with mock.patch.object(operators.Operators, "allows", lambda self, name: not name.startswith("mixture")):
        generator = check_on_card(*old_and_new("mixtral"))
    assert generator.model.model.layers[0].block_sparse_moe.arrangement.stack is not None


def case_adapters():
    old, new = old_and_new("llama")
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(old, Path(folder, "lora"), 3)
        options = {"adapters": {"lora": Path(folder, "lora")}}
        assert answers(check_on_card(old, new, **options), "lora") == answers(Generator(new, **CARD, **options), "lora")


def case_a_trainer_on_the_same_card():
    old, new = old_and_new("mixtral")
    generator, trainer = Generator(old, dtype="bfloat16", **CARD), copy.deepcopy(new).to("hpu").requires_grad_()
    answers(generator)
    expected = answers(Generator(new, dtype="bfloat16", **CARD))
    gc.collect()
    in_use = memory.pool.in_use
    generator.update_weights(dict(trainer.named_parameters()))
    with stats.counting() as again:
        generator.update_weights(dict(trainer.named_parameters()))
    assert again["compilations"] == again["cpu_fallbacks"] == 0
    assert memory.pool.in_use == in_use
    generator.update_weights(old.state_dict())
    generator.update_weights(trainer.named_parameters())
    with torch.no_grad():
        trainer.lm_head.weight.fill_(torch.nan)
    with pytest.raises(InputError, match="NaN"):
        generator.update_weights(trainer.state_dict())
    assert answers(generator) == expected


def check_sleep(generator):
    before = answers(generator)
    runners = [generator.engine.runner, *generator.engine.proposer.runners()]
    size = sum(buffer.nbytes for runner in runners for buffer in itertools.chain(*runner.buffers))
    gc.collect()
    in_use = memory.pool.in_use
    gc.disable()  # the memory must not wait for the collector
    try:
        generator.sleep()
        assert in_use - memory.pool.in_use >= size > 0
    finally:
        gc.enable()
    with stats.counting() as waking:
        generator.wake()
    assert waking["compilations"] <= len(runners) - 1  # no step, but two models' caches are now zeroed together
    assert bool(waking["graphs"]) == settings.LAZY
    assert memory.pool.in_use == in_use
    with stats.counting() as generating:
        assert answers(generator) == before
    assert generating["graphs"] == generating["compilations"] == 0


def case_sleep_with_slots():
    check_sleep(Generator(old_and_new("llama")[0], **CARD))


def case_sleep_with_two_pools():
    check_sleep(Generator(old_and_new("gemma2")[0], **CARD, **PAGES))


def case_sleep_with_recurrent_states():
    check_sleep(Generator(old_and_new("granitemoehybrid")[0], **CARD, **PAGES))


def case_sleep_with_a_draft_model():
    old, new = old_and_new("llama")
    check_sleep(Generator(old, assistant_model=new, **CONSTANT, **CARD, **PAGES))


def case_a_trainer_fits_only_while_it_sleeps():
    old, new = old_and_new("llama")
    generator = Generator(old, **CARD, max_length=256)
    answers(generator)
    gc.collect()
    with mock.patch.object(settings, "MEMORY", memory.pool.in_use + 50_000):
        with pytest.raises(RuntimeError, match="Allocation failed"):
            torch.empty(150_000, dtype=torch.uint8, device="hpu")
        generator.sleep()
        activations = torch.empty(150_000, dtype=torch.uint8, device="hpu")
        in_use = memory.pool.in_use
        with pytest.raises(MemoryError, match="still asleep"):
            generator.wake()
        assert memory.pool.in_use == in_use
        del activations
    generator.update_weights(new.state_dict())
    generator.wake()
    assert answers(generator) == answers(Generator(new, **CARD, max_length=256))


def case_the_self_check_passes_and_notices_a_lost_write():
    [path] = [each for each in self_check.paths("use_hpu_graphs", ["llama"]) if "weights" in each.name]
    assert self_check.run_path(path, "hpu", goes_on=KeyboardInterrupt).passed
    written, write = set(), overwriting.overwrite

    def only_before_the_capture(target, values):
        if target not in written:
            written.add(target)
            write(target, values)

    with mock.patch.object(overwriting, "overwrite", only_before_the_capture):
        assert not self_check.run_path(path, "hpu", goes_on=KeyboardInterrupt).passed


def case_models_that_embed():
    for model_type in ("bert", "qwen3"):
        with tempfile.TemporaryDirectory() as folder:
            new, texts = changed(pooling.save_model(Path(folder), model_type)), pooling.texts_of([5, 9])
            generator = Generator.from_pretrained(folder, task="embed", prefill_chunk=64, **CARD)
        generator.embed(texts)
        generator.sleep()
        generator.update_weights(new.state_dict())
        generator.wake()
        with stats.counting() as added:
            pooling.assert_close(generator.embed(texts), pooling.plain_embeddings(new, texts))
        assert added["graphs"] == added["compilations"] == 0
