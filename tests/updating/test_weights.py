"""After `update_weights`, a generator answers as a new one does."""

import copy
import random
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.devices.cpu.late_graph import RECORDED_RUN
from optimum_gen.diagnostics.tiny import tiny_model, tiny_variants
from support.adapters import write_adapter
from support.checker import check_generator
from support.drafts import CONSTANT, record_drafts, save_with_head
from support.updating import PAGES, answers, check_update, mixed, old_and_new

TUNED = {"device": "cpu", "use_hpu_graphs": True}
PLAIN = {"device": "cpu", "use_hpu_graphs": False}
each_path = pytest.mark.parametrize("path", [TUNED, PLAIN], ids=["tuned", "plain"])


def stored(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("model_type", "variant"), tiny_variants())
def test_every_family(model_type, variant, tmp_path):
    old, new = old_and_new.__wrapped__(model_type, variant)
    generator = check_update(old, new, dtype="bfloat16", **TUNED, **PAGES)
    assert generator.device.is_tuned
    assert generator.graphs_built
    check_update(old, new, stored(new, tmp_path), **PLAIN)


@each_path
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("given", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_any_float_is_rounded_as_loading_rounds_it(path, dtype, given):
    old, new = old_and_new("qwen2")
    tensors = {name: tensor.to(given) for name, tensor in new.state_dict().items()}
    check_update(old, mixed(old, tensors), tensors, dtype=dtype, **path)


@pytest.mark.parametrize("seed", range(8))
def test_random_subsets_one_after_another(seed):
    rng = random.Random(seed)
    model_type = ("llama", "mixtral", "gpt2", "deepseek_v3")[seed % 4]
    path = PLAIN if seed > 5 else TUNED
    options = {"dtype": rng.choice(["float32", "bfloat16"]), **rng.choice([PAGES, {}]), **path}
    model = old_and_new(model_type)[0]
    generator = Generator(model, **options)
    answers(generator)
    for _ in range(3):
        pairs = rng.sample(list(model.named_parameters()), rng.randint(1, 12))
        noise = torch.Generator().manual_seed(rng.getrandbits(32))
        tensors = {name: old + 0.1 * torch.randn(old.shape, generator=noise) for name, old in pairs}
        generator.update_weights(rng.choice([dict, list, iter])(tensors.items()))
        model = mixed(model, tensors)
        assert answers(generator) == answers(Generator(model, **options))


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "deepseek_v3", "granitemoehybrid"])
def test_recorded_prompt_steps_read_the_new_weights(model_type):
    old, new = old_and_new(model_type)
    generator = Generator(old, dtype="bfloat16", **TUNED)
    for _ in range(RECORDED_RUN):
        answers(generator)
    assert generator.device._late_memory.recordings
    generator.sleep()
    generator.update_weights(new.state_dict())
    generator.wake()
    assert answers(generator) == answers(Generator(new, dtype="bfloat16", **TUNED))


def test_the_updated_model_matches_transformers():
    old, new = old_and_new("llama")
    generator = check_update(old, new, **TUNED, **PAGES)
    check_generator(generator, new)
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(generator.model(tokens).logits, new(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_packed_weights_may_grow_and_shrink(model_type):
    """In 12 bits, a weight with exponents of every size takes a third more room than one with few."""
    old, new = old_and_new(model_type, intermediate_size=128)
    options, noise = {"dtype": "bfloat16", **TUNED}, torch.Generator().manual_seed(0)
    wide = {
        name: tensor * 2.0 ** -torch.randint(40, tensor.shape, generator=noise) if tensor.dim() > 1 else tensor
        for name, tensor in new.state_dict().items()
    }
    generator = check_update(old, mixed(old, wide), **options)
    generator.update_weights(new.state_dict())
    assert answers(generator) == answers(Generator(new, **options))


def test_packing_again_leaves_no_memory_behind():
    """Each update moves one more weight than the next does, so that every arena keeps a weight that is in use."""
    model = tiny_model("llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=2)
    generator, pairs = Generator(model, **TUNED), [pair for pair in model.named_parameters() if "mlp" in pair[0]]
    generator.update_weights(pairs)
    before = psutil.Process().memory_info().rss
    for first in range(len(pairs)):
        for _ in range(6):
            generator.update_weights(pairs[first:])
    assert psutil.Process().memory_info().rss - before < 64 << 20  # 252 MiB were packed


@each_path
@pytest.mark.parametrize("names", [["model.embed_tokens.weight"], ["lm_head.weight"], None], ids=str)
def test_a_tied_weight_changes_under_either_name(path, names):
    old, new = old_and_new("llama", tie_word_embeddings=True)
    tensors = dict.fromkeys(names or ("lm_head.weight", "model.embed_tokens.weight"), new.lm_head.weight)
    check_update(old, mixed(old, tensors), iter(tensors.items()), **path)


@each_path
def test_the_trainer_s_tensors_are_copied_and_left_alone(path):
    old, new = old_and_new("qwen2")
    trainer = copy.deepcopy(new).requires_grad_()
    generator = Generator(old, **path)
    with torch.inference_mode():
        generator.update_weights(dict(trainer.named_parameters()))
    expected = answers(Generator(new, **path))
    with torch.no_grad():
        for parameter in trainer.parameters():
            parameter.fill_(1)
    assert answers(generator) == expected
    assert not any(each.requires_grad or each.is_inference() for each in generator.model.parameters())
    generator.update_weights(old.named_parameters())
    assert all((parameter == 1).all() for parameter in trainer.parameters())


def test_an_iterator_may_use_one_buffer_for_all_tensors():
    old, new = old_and_new("llama")

    def through_a_bucket():
        bucket = torch.empty(max(parameter.numel() for parameter in new.parameters()))
        for name, parameter in new.named_parameters():
            yield name, bucket[: parameter.numel()].view_as(parameter).copy_(parameter)

    check_update(old, new, through_a_bucket(), **TUNED)


def test_the_generator_s_own_weights_can_be_swapped():
    old, _ = old_and_new("llama")
    generator = Generator(old, **PLAIN)
    first, second = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))
    own, original = generator.model.state_dict(), old.state_dict()
    generator.update_weights({first: own[second], second: own[first]})
    swapped = mixed(old, {first: original[second], second: original[first]})
    assert answers(generator) == answers(Generator(swapped, **PLAIN))


@each_path
@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_mapped_checkpoint_stays_as_it_is(path, is_pickle, tmp_path):
    old, new = old_and_new("qwen2")
    old.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    if is_pickle:
        file.unlink()
        torch.save(old.state_dict(), file := tmp_path / "pytorch_model.bin")
    content = file.read_bytes()
    with torch.serialization.set_default_mmap_options(torch.serialization.MAP_SHARED):
        generator, other = (Generator.from_pretrained(tmp_path, **path) for _ in range(2))
    before = answers(other)
    generator.update_weights(new.state_dict())
    check_generator(generator, new, calls=[((9,), 3)])
    assert answers(other) == before
    assert file.read_bytes() == content


def test_weights_that_a_pickle_keeps_in_one_memory_change_apart(tmp_path):
    old, new = old_and_new("llama", tie_word_embeddings=False)
    shared = old.state_dict() | {"lm_head.weight": old.model.embed_tokens.weight}
    old.config.save_pretrained(tmp_path)
    torch.save(shared, tmp_path / "pytorch_model.bin")
    generator, head = Generator.from_pretrained(tmp_path, **PLAIN), {"lm_head.weight": new.lm_head.weight}
    generator.update_weights(head)
    check_generator(generator, mixed(old, head), calls=[((9,), 3)])


def test_what_loading_passes_over_is_passed_over():
    old, new = old_and_new("gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in new.state_dict().items()}
    masks = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "h.0.attn.masked_bias": torch.tensor(-torch.inf),
    }
    check_update(old, new, tensors | masks | {"lm_head.bias": torch.zeros(131)}, **TUNED)


@each_path
def test_adapters_apply_to_the_new_weights(path, tmp_path):
    old, new = old_and_new("qwen2", tie_word_embeddings=False)
    write_adapter(old, tmp_path / "lora", 3)
    options = {"adapters": {"lora": tmp_path / "lora"}, **path, **PAGES}
    generator = Generator(old, **options)
    before = answers(generator, "lora")
    generator.update_weights(new.state_dict())
    fresh = Generator(new, **options)
    assert answers(generator, "lora") == answers(fresh, "lora") != before
    assert answers(generator) == answers(fresh)


def test_a_draft_model_keeps_its_own_weights():
    old, new = old_and_new("llama")
    options = {"assistant_model": old, **CONSTANT, **TUNED, **PAGES}
    generator = Generator(old, **options)
    answers(generator)
    generator.update_weights(new.state_dict())
    assert answers(generator) == answers(Generator(new, **options))
    assert generator.session.stats().drafted


@each_path
def test_a_prediction_head_is_updated_with_its_model(path, tmp_path):
    save_with_head(tmp_path / "old", "deepseek_v3")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    noise = torch.Generator().manual_seed(0)
    tensors = load_file(tmp_path / "old" / "model.safetensors")
    tensors = {name: each + 0.1 * torch.randn(each.shape, generator=noise) for name, each in tensors.items()}
    (tmp_path / "new" / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "new" / "pytorch_model.bin")

    def drafts_of(generator):
        recorded = record_drafts(generator)
        generator.generate([[1, 2, 3, 4, 5, 1]], SamplingParams(max_new_tokens=6, ignore_eos=True))
        return torch.stack([logits for *_, logits in recorded()])

    options = {"use_mtp": True, **CONSTANT, **path, **PAGES}
    generator, fresh = (Generator.from_pretrained(tmp_path / name, **options) for name in ("old", "new"))
    drafts_of(generator)
    generator.update_weights(tensors)
    torch.testing.assert_close(drafts_of(generator), drafts_of(fresh), atol=1e-5, rtol=0)
    with pytest.raises(InputError, match=r"no weight named 'model.layers.2.eh.weight'"):
        generator.update_weights({"model.layers.2.eh.weight": torch.zeros(1)})

    without_head = Generator.from_pretrained(tmp_path / "old", **path)
    without_head.update_weights(tensors)
    assert [tokens for tokens, *_ in answers(without_head)] == [tokens for tokens, *_ in answers(fresh)]
