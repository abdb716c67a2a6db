"""A refused update says why, and changes nothing."""

import dataclasses
from unittest import mock

import pytest
import torch

from optimum_gen import Generator, InputError
from optimum_gen.devices.cpu.packing import Packer
from optimum_gen.diagnostics import quantized
from optimum_gen.diagnostics.tiny import tiny_config, tiny_model
from optimum_gen.model import registry
from optimum_gen.options import Options
from optimum_gen.planning import fit
from optimum_gen.startup.local import open_run
from optimum_gen.startup.updating import updatable_weights
from support.adapters import write_adapter
from support.updating import PAGES, answers, old_and_new

OPTIONS = {"device": "cpu", "dtype": "float16", **PAGES}
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
ONES = torch.ones(64)


def with_one(value):
    return torch.cat((ONES[1:], torch.tensor([value])))


class Sharded(torch.Tensor):
    def full_tensor(self):
        return self


LAST_PAIRS = {
    "a typing error": (
        ("model.norm.wieght", ONES),
        "no weight named 'model.norm.wieght'. The nearest is 'model.norm.w",
    ),
    "a layer too many": (("model.layers.2.input_layernorm.weight", ONES), "no weight named"),
    "a bias that it lacks": (("model.norm.bias", ONES), "no weight named"),
    "zeros for no layer": (("model.layers.2.mlp.up_proj.bias", ONES * 0), "no weight named"),
    "a vision tower": (("vision_tower.norm.weight", ONES), "no weight named"),
    "a value head": (("v_head.weight", ONES), "no weight named"),
    "a wrapper's name": ((f"module.{NORM}", ONES), "names of model.module"),
    "peft's name": ((f"base_model.model.{NORM}", ONES), "Merge the adapter"),
    "a long name": (("x" * 10**6, ONES), "no weight named 'x{199}\\.$"),
    "a shard": ((NORM, ONES[:32]), r"has shape \[32\], and the model needs \[64\]"),
    "a shape that would broadcast": ((NORM, ONES[:1]), r"has shape \[1\]"),
    "NaN": ((NORM, with_one(torch.nan)), "NaN or infinity"),
    "infinity": ((NORM, with_one(-torch.inf)), "NaN or infinity"),
    "too large for the dtype": ((NORM, with_one(1e5)), "beyond the range of torch.float16"),
    "integers": ((NORM, ONES.to(torch.int8)), "quantized"),
    "FP8 codes": ((NORM, ONES.to(torch.float8_e4m3fn)), "quantized"),
    "no data": ((NORM, ONES.to("meta")), "meta device"),
    "sparse": ((NORM, ONES.to_sparse()), "plain tensor"),
    "distributed": ((NORM, ONES.as_subclass(Sharded)), r"full_tensor\(\)"),
    "an array": ((NORM, ONES.numpy()), "must be a torch tensor"),
    "no name": (ONES, "pairs of a name and a tensor"),
    "twice": ((EMBEDDING, torch.ones(131, 64)), "given twice"),
    "two spellings": (("layers.0.input_layernorm.weight", ONES), "name the same weight"),
    "a tie with two values": (("lm_head.weight", torch.ones(131, 64)), "are tied in this model"),
}


@pytest.fixture(scope="module")
def warm():
    """A generator whose prefix cache is in use, and its answers."""
    generator = Generator(old_and_new("llama", tie_word_embeddings=True)[0], **OPTIONS)
    answers(generator)
    before = answers(generator)
    assert all(cached for *_, cached in before)
    return generator, before


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(("last", "message"), LAST_PAIRS.values(), ids=LAST_PAIRS)
def test_a_bad_pair_behind_good_ones(warm, form, last, message):
    generator, before = warm
    good = [pair for pair in old_and_new("llama", tie_word_embeddings=True)[1].named_parameters() if pair[0] != NORM]
    with pytest.raises(InputError, match=message):
        generator.update_weights(form([*good, last]))
    assert answers(generator) == before


@pytest.mark.parametrize("argument", [None, "folder", ONES, torch.nn.Linear(1, 1), iter(())], ids=type)
def test_what_holds_no_pairs(warm, argument):
    with pytest.raises(InputError, match=r"takes a mapping or pairs|may have been used up"):
        warm[0].update_weights(argument)


def test_an_iterator_that_raises(warm):
    def failing():
        yield NORM, ONES
        raise OSError("the trainer has gone")

    generator, before = warm
    with pytest.raises(OSError, match="the trainer has gone"):
        generator.update_weights(failing())
    assert answers(generator) == before


def test_an_expert_that_is_given_alone_and_in_its_stack():
    generator = Generator(old_and_new("mixtral")[0], device="cpu")
    count, block = generator.model.config.num_local_experts, "model.layers.0.mlp.experts"
    tensors = {f"{block}.down_proj": torch.ones(count, 64, 100), f"{block}.1.w2.weight": torch.ones(64, 100)}
    with pytest.raises(InputError, match="name the same weight"):
        generator.update_weights(tensors)


def test_nothing_runs_on_half_an_update(monkeypatch):
    old, new = old_and_new("llama")
    generator, pack, packed = Generator(old, **OPTIONS), Packer.plain, []

    def pack_three(*arguments):
        if len(packed) == 3:
            raise KeyboardInterrupt
        packed.append(pack(*arguments))
        return packed[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Packer, "plain", pack_three)
        with pytest.raises(KeyboardInterrupt):
            generator.update_weights(new.state_dict())
    generator.update_weights({NORM: ONES})
    with pytest.raises(InputError, match=f"cut short.*again with {EMBEDDING}"):
        answers(generator)
    generator.update_weights(new.state_dict())
    assert answers(generator) == answers(Generator(new, **OPTIONS))


def check_refused(generator, message):
    before = answers(generator)
    with pytest.raises(InputError, match=f"update_weights cannot change .*{message}"):
        generator.update_weights({NORM: ONES})
    generator.sleep()
    generator.wake()
    assert answers(generator) == before


def test_weights_that_were_rounded_while_loading():
    check_refused(Generator(old_and_new("llama")[0], device="cpu", quantize="int8"), "quantize='int8'")


def test_a_quantized_checkpoint(tmp_path):
    config = tiny_config("llama", **quantized.WIDTHS, head_dim=64, tie_word_embeddings=False)
    quantized.write_random(tmp_path, "GPTQ", config)
    check_refused(Generator.from_pretrained(tmp_path, device="cpu"), r"stored quantized \(GPTQ")


def test_a_merged_adapter(tmp_path):
    old, _ = old_and_new("llama")
    write_adapter(old, tmp_path / "lora", 2)
    check_refused(Generator(old, device="cpu", peft_model=str(tmp_path / "lora")), "peft_model")


def test_streamed_weights(monkeypatch):
    monkeypatch.setattr(fit, "must_stream", lambda parts: True)
    generator = Generator(old_and_new("llama")[0], device="cpu", disk_offload=True, use_hpu_graphs=False)
    check_refused(generator, "disk_offload")


@pytest.mark.parametrize(("part", "message"), [("fp8", "a model under FP8"), ("deployment", "the weights of replicas")])
def test_runs_that_need_other_packages(part, message):
    startup = dataclasses.replace(open_run(Options(device="cpu"), old_and_new("llama")[0]), **{part: mock.Mock()})
    assert updatable_weights(startup, mock.Mock()).startswith(f"update_weights cannot change {message}")


@pytest.mark.parametrize(
    ("module", "message"),
    [("transformers_modules.remote", "its repository's own code"), ("optimum.habana.transformers", "optimum-habana")],
)
def test_a_model_that_runs_through_other_code(module, message, monkeypatch):
    monkeypatch.setattr(registry, "model_types", list)
    model = tiny_model("llama")
    model.__class__ = type("Other", (type(model),), {"__module__": module})
    check_refused(Generator(model, device="cpu"), message)
