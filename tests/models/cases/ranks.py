"""Every family split over CPU ranks by DeepSpeed. Each rank compares with one process of plain transformers."""

import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics import tiny
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from optimum_gen.models import olmo2
from support.checker import check_drafts_and_beams, check_generator, check_pages, tiny_model
from support.hybrids import long_memory
from support.plain import Generator

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SHARED_FOLDER = Path(url2pathname(urlparse(os.environ["INIT_METHOD"]).path)).parent
CALLS = (((7, 9), 3),)

dist.init_process_group("gloo", init_method=os.environ["INIT_METHOD"], rank=RANK, world_size=RANKS)


def saved(model, name):
    folder = SHARED_FOLDER / name
    if RANK == 0:
        model.save_pretrained(folder, max_shard_size="200KB")
    dist.barrier()
    return folder


def load(folder, **options):
    generator = Generator.from_pretrained(folder, device="cpu", batch_size=2, **options)
    assert (generator.group.size, "deepspeed" in sys.modules) == (RANKS, True)
    return generator


def collectives_per_decode_step(generator):
    counts, group = [], generator.group
    for new_tokens in (1, 2):
        with (
            mock.patch.object(group, "all_reduce", wraps=group.all_reduce) as sums,
            mock.patch.object(group, "broadcast", wraps=group.broadcast) as broadcasts,
        ):
            generator.generate([[5]], SamplingParams(max_new_tokens=new_tokens, do_sample=True, ignore_eos=True))
        counts.append(sums.call_count + broadcasts.call_count)
    return counts[1] - counts[0]


def most_collectives(decoder):
    """Two a layer, and a third where its norm spans the heads of all ranks."""
    spans_heads = decoder.family.forwards.get("self_attn") is olmo2.attention or decoder.family.recurrent == "mamba"
    return (2 + spans_heads) * len(decoder.layers) + 2


def matches_one_process(model_type, variant):
    """The tiny models have biases, 131 tokens and mostly 2 KV heads, which 3 ranks outnumber."""
    model = tiny_model(model_type, variant)
    folder = saved(model, f"{model_type}-{variant}")
    generator = load(folder)
    check_generator(generator, model, CALLS)
    decoder = generator.engine.decoder
    assert 0 < collectives_per_decode_step(generator) <= most_collectives(decoder)

    if mixture := decoder.architecture.mixture:
        by_expert = load(folder, parallel_strategy="ep")
        check_generator(by_expert, model, CALLS)
        assert collectives_per_decode_step(by_expert) <= most_collectives(decoder)
        block = by_expert.engine.decoder.layers[min(mixture.layers)].get_submodule(decoder.family.moe)
        widths = [len(expert.w1.weight) for expert in block.experts if hasattr(expert, "w1")]
        assert widths == [mixture.width] * len(decoder.shard.share(mixture.experts))


def decodes_in_place(model_type):
    with mock.patch.object(CpuDevice, "builds_per_shape", True):  # which gives it a card's shapes
        assert check_drafts_and_beams(model_type).group.size == RANKS


for name, variant in tiny.tiny_variants():
    globals()[f"case_{name}-{variant}"] = partial(matches_one_process, name, variant)
for name in registry.model_types():
    globals()[f"case_in_place-{name}"] = partial(decodes_in_place, name)


def case_recurrent_states_in_pages_and_in_groups_that_ranks_share():
    check_pages("granitemoehybrid", use_hpu_graphs=True)
    if not IS_TRANSFORMERS_4:  # whose norm ignores the groups
        model = long_memory("granitemoehybrid", mamba_n_groups=2)
        check_generator(load(saved(model, "groups")), model, CALLS)


def case_the_tuned_path_splits_experts_both_ways():
    model = tiny_model("qwen3_moe", "windowed_top_1")  # with one choice, most ranks have no expert to run
    for strategy in ("none", "ep"):
        check_generator(load(saved(model, "tuned"), use_hpu_graphs=True, parallel_strategy=strategy), model, CALLS)


def case_pages_are_listed_or_walked_on_every_rank():
    for model_type, is_tuned in (("mistral", False), ("bloom", True)):
        assert check_pages(model_type, use_hpu_graphs=is_tuned).group.size == RANKS


def case_parallel_residuals_are_summed_once_a_layer():
    for model_type in ("codegen", "cohere", "falcon", "gpt_neox", "gptj", "phi"):
        assert collectives_per_decode_step(load(saved(tiny_model(model_type), f"parallel-{model_type}"))) == 2 + 2


def case_four_kv_heads_need_not_divide():
    model = tiny_model("llama", num_key_value_heads=4)
    check_generator(load(saved(model, "uneven"), use_flash_attention=True), model, CALLS)


def case_a_row_parallel_bias_is_added_once():
    model = tiny.tiny_model("starcoder2")
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias.fill_(1)
        layer.mlp.c_proj.bias.fill_(1)
    generator = load(saved(model, "biased"))
    check_generator(generator, model, CALLS)
    assert (generator.model.model.layers[0].mlp.c_proj.bias is not None) == (RANK == 0)


def case_ranks_seeded_differently_sample_the_same_tokens():
    generator = load(saved(tiny.tiny_model("llama", eos_token_id=[2, 3, 5, 7, 11, 13]), "sampled"))
    torch.manual_seed(RANK)
    completions = generator.generate([[5], [5], [6, 7]], SamplingParams(do_sample=True, max_new_tokens=20))
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, [(each.token_ids, each.finish_reason) for each in completions])
    assert all(theirs == everyone[0] for theirs in everyone)


class Float32Reads(TorchDispatchMode):
    """Counts the float32 numbers that ops other than views take in."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            matrices = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() > 1 and not arg.is_meta]
            self.count += sum(matrix.numel() for matrix in matrices if matrix.dtype == torch.float32)
        return op(*args, **(kwargs or {}))


def case_a_rank_reads_only_its_share():
    for model_type in ("llama", "gpt_neox", "granitemoe"):
        model = tiny_model(model_type, hidden_size=96, num_attention_heads=6, num_key_value_heads=6)
        folder = saved(model, f"read-{model_type}")
        with Float32Reads() as reads:
            load(folder, dtype="bfloat16")  # converting shows each read, which sharing the file's pages would not
        whole = model.get_input_embeddings().weight.numel()
        split = sum(each.numel() for each in model.parameters() if each.dim() > 1) - whole
        assert reads.count - whole == pytest.approx(split / RANKS, rel=0.05), model_type


def case_more_ranks_than_heads_or_experts_are_refused():
    one_head = saved(tiny_model("llama", num_attention_heads=1, num_key_value_heads=1), "one_head")
    with pytest.raises(InputError, match=f"1 query heads, too few for {RANKS} ranks"):
        load(one_head)
    one_expert = saved(tiny_model("mixtral", num_local_experts=1, num_experts_per_tok=1), "one_expert")
    with pytest.raises(InputError, match=f"1 experts, too few for {RANKS} ranks"):
        load(one_expert, parallel_strategy="ep")
