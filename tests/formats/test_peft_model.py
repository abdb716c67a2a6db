"""`--peft_model` over quantized weights, against peft over the dequantized ones. `case_*` runs on two ranks."""

import copy
import os
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from standin.child import WITHOUT_STAND_IN, Launch

from optimum_gen import InputError
from optimum_gen.loading.source import Source
from support.adapters import check_mixed
from support.checker import check_generator
from support.plain import Generator
from support.quantized import dequantized, held_bytes, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CALLS = (((7, 3), 2),)
ALL = {"target_modules": "all-linear"}
TIED = {"tie_word_embeddings": True}
# The layout, whether the CPU's kernels run, the model's fields, and LoraConfig's.
CASES = {
    "QLoRA": ("NF4", True, {}, ALL),
    "reordered": ("GPTQ, reordered", False, {}, ALL | {"use_rslora": True}),
    "saved modules": ("NVFP4", True, TIED, ALL | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied embedding": ("AWQ", False, TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("int8", True, TIED, {"target_modules": ["lm_head"]}),
    "biases": (
        "FP8",
        False,
        {"attention_bias": True},
        {"target_modules": ["v_proj"], "bias": "all", "lora_bias": True},
    ),
}


def save_adapter(base, folder, seed=0, **settings):
    """Writes an adapter whose every weight has moved, and returns peft's model with it."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.03 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()


def check_case(name, folder, **options):
    layout, is_tuned, fields, settings = CASES[name]
    model, adapter = write(folder / "model", layout, **fields), str(folder / "adapter")
    base = dequantized(model)
    expected = save_adapter(base, adapter, **settings)
    generator = Generator.from_pretrained(model, peft_model=adapter, device="cpu", use_hpu_graphs=is_tuned, **options)
    check_generator(generator, expected, CALLS)
    return generator, base, expected


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_pefts_and_the_weights_stay_small(name, tmp_path):
    generator, base, expected = check_case(name, tmp_path)
    assert held_bytes(generator.model) < held_bytes(base) / 2

    tokens = torch.tensor([[5, 6, 7, 8]])
    plain = Source.from_pretrained(str(tmp_path / "model"), peft_model=str(tmp_path / "adapter")).load_plain_model()
    torch.testing.assert_close(plain(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=0)
    assert (base(tokens).logits - expected(tokens).logits).abs().max() > 0.01, "the adapter must matter"


def test_named_adapters_apply_on_top(tmp_path):
    model = write(tmp_path / "model", "int4")
    first = save_adapter(dequantized(model), tmp_path / "first", **ALL).merge_and_unload()
    second = save_adapter(first, tmp_path / "second", seed=1, target_modules=["q_proj", "down_proj"])
    options = {"peft_model": str(tmp_path / "first"), "adapters": {"own": tmp_path / "second"}, "batch_size": 3}
    check_mixed(Generator.from_pretrained(model, device="cpu", **options), {None: first, "own": second})


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}, "use_dora, which needs plain"),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}, "o_proj.weight itself"),
        ("mixtral", ALL, "a LoRA on the parameter"),
    ],
)
def test_what_needs_plain_weights_is_refused(tmp_path, model_type, settings, message):
    model = write(tmp_path / "model", "FP8", model_type)
    save_adapter(dequantized(model), tmp_path / "adapter", **settings)
    with pytest.raises(InputError, match=f"{message}.* original checkpoint"):
        Generator.from_pretrained(model, peft_model=str(tmp_path / "adapter"), device="cpu")


def case_two_ranks():
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", init_method=os.environ["INIT_METHOD"], rank=rank, world_size=2)
    for name in ("QLoRA", "tied head", "biases"):
        with tempfile.TemporaryDirectory() as folder:
            assert check_case(name, Path(folder), parallel_strategy="tp")[0].group.size == 2


@pytest.mark.parametrize(("launch", "case"), Launch("ranks", __file__, ranks=2, **WITHOUT_STAND_IN).cases())
def test_on_two_ranks(launch, case):
    launch.check(case)
