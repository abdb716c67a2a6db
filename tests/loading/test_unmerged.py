"""Many adapters in one batch, against peft's own unmerged layers."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import GenerationError, InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.devices.kernels import Kernels
from optimum_gen.diagnostics.tiny import DIMENSIONS, tiny_variants
from optimum_gen.loading import build
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.planning.footprint import Layout
from optimum_gen.startup.local import open_run
from support.adapters import check_mixed, mixed_job, with_adapters, write_adapter
from support.checker import check_generator, plain_logits, tiny_model
from support.checkpoints import byte_tokenizer, save_tiny
from support.native import native_kernels  # noqa: F401
from support.plain import Generator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PATTERNS = {"rank_pattern": {"layers.1.self_attn.k_proj": 7}, "alpha_pattern": {"q_proj": 3}}
LLAMA = {
    "all": {"r": 8, "target_modules": "all-linear"},
    "patterns": {"r": 3, "target_modules": ["q_proj", "k_proj"], **PATTERNS},
    "first layer": {"r": 5, "target_modules": ["up_proj", "o_proj"], "use_rslora": True, "layers_to_transform": 0},
    "ends": {"r": 1, "target_modules": ["embed_tokens", "lm_head"]},
}
KINDS = {
    ("llama", "default"): LLAMA,
    ("llama", "biased"): {  # its head is tied
        "head": {"r": 2, "target_modules": ["lm_head", "down_proj"]},
        "embedding": {"r": 3, "target_modules": ["embed_tokens"]},
        "kept tied": {"r": 4, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    },
    ("gpt2", "default"): {"fused": {"r": 2, "target_modules": ["c_attn", "wpe"]}, "all": LLAMA["all"]},
    ("gemma3_text", None): {"ends": LLAMA["ends"]},  # it scales its embeddings
}
PROMPT, GREEDY = [5, 6, 7, 8, 5, 6, 7, 8, 5], SamplingParams(max_new_tokens=6, ignore_eos=True)


def save_with_peft(model, folder, **settings):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_row_of_a_mixed_batch_equals_peft(kind, tmp_path, caplog):
    model, folders = tiny_model(*kind), {name: tmp_path / name for name in KINDS[kind]}
    references = {None: model} | {name: save_with_peft(model, folders[name], **KINDS[kind][name]) for name in folders}
    for options in ({}, {"use_hpu_graphs": True}, {"use_hpu_graphs": True, "page_size": 4, "prefill_chunk": 8}):
        generator = Generator(model, adapters=folders, device="cpu", batch_size=5, **options)
        check_mixed(generator, references, mixed_job(references, (5, 9, 3, 7, 12, 1, 6), 5))
    torch.testing.assert_close(generator.model([PROMPT]).logits, model(torch.tensor([PROMPT])).logits)
    assert "tied" not in caplog.text


@pytest.mark.parametrize(("model_type", "variant"), [*dict(tiny_variants()).items()])
def test_every_family_takes_adapters_as_it_is(model_type, variant):
    model = tiny_model(model_type, variant)
    generator, references = with_adapters(model, device="cpu")
    check_mixed(generator, references, mixed_job(references, (3, 2, 4), 2))


@pytest.mark.parametrize("options", [{}, {"page_size": 4, "use_hpu_graphs": True}], ids=["slots", "pages"])
def test_beams_drafts_and_scores_use_the_adapter(options):
    model = tiny_model("llama", vocab_size=9)
    generator, references = with_adapters(model, device="cpu", prompt_lookup_num_tokens=3, **options)
    plain = {name: Generator(reference, device="cpu") for name, reference in references.items()}
    for params in (replace(GREEDY, max_new_tokens=24), replace(GREEDY, num_beams=2)):
        mixed = generator.generate([PROMPT] * 3, [replace(params, adapter=name) for name in plain])
        assert [each.token_ids for each in mixed] == [g.generate([PROMPT], params)[0].token_ids for g in plain.values()]
    assert generator.session.stats().accepted
    for name, reference in references.items():
        expected = plain_logits(reference, PROMPT, [3, 4]).log_softmax(-1)[[0, 1], [3, 4]]
        [score] = generator.score([(PROMPT, [3, 4])], adapter=name)
        assert score.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_prefix_is_shared_within_an_adapter_and_never_across():
    generator, references = with_adapters(tiny_model("llama"), device="cpu", page_size=4)
    job = [PROMPT * 3] * 3, [replace(GREEDY, adapter=name) for name in references]
    assert [each.cached_tokens for each in check_mixed(generator, references, job)] == [0, 0, 0]
    assert [each.cached_tokens for each in check_mixed(generator, references, job)] == [26, 26, 26]
    for salt in ("wide", "'wide'", "('wide', '')"):
        assert generator.generate([PROMPT * 3], replace(GREEDY, cache_salt=salt))[0].cached_tokens == 0


@pytest.mark.parametrize("tuned", [False, True])
def test_an_adapter_that_overflows_fails_only_its_own_rows(tuned, tmp_path):
    model, folders = tiny_model("llama"), {name: tmp_path / name for name in ("huge", "sound")}
    write_adapter(model, folders["huge"], 2, size=3e37)
    write_adapter(model, folders["sound"], 3)
    generator = Generator(model, adapters=folders, device="cpu", batch_size=3, use_hpu_graphs=tuned)
    each = [replace(GREEDY, adapter=name) for name in ("huge", None, "sound")]
    with pytest.raises(GenerationError) as raised:
        generator.generate([PROMPT] * 3, each)
    sound = Generator(model, adapters={"sound": folders["sound"]}, device="cpu").generate([PROMPT] * 2, each[1:])
    assert raised.value.completions == [None, *sound]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tuned", [False, True])
def test_sixteen_bits_stay_near(dtype, tuned):
    generator, references = with_adapters(tiny_model("llama"), device="cpu", dtype=dtype, use_hpu_graphs=tuned)
    expected = {name: plain_logits(each, PROMPT[:1], PROMPT[1:]).log_softmax(-1) for name, each in references.items()}
    for name in references:
        [score] = generator.score([(PROMPT[:1], PROMPT[1:])], adapter=name)
        own = expected[name][range(8), PROMPT[1:]]
        assert score.token_logprobs == pytest.approx(own.tolist(), abs=0.2)


def test_adapters_apply_on_top_of_a_merged_one(tmp_path):
    model = tiny_model("llama")
    merged = write_adapter(model, tmp_path / "merged", 2)
    references = {None: merged, "own": write_adapter(merged, tmp_path / "own", 3)}
    options = {"peft_model": str(tmp_path / "merged"), "adapters": {"own": tmp_path / "own"}}
    check_mixed(Generator(model, device="cpu", batch_size=2, **options), references)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("inputs", "outputs", "width"), [(1, 1, 1), (37, 33, 3), (640, 128, 2)])
def test_the_kernel_equals_torch_for_any_number_of_an_adapter(kernels, dtype, inputs, outputs, width):
    owners, rows = torch.tensor([1] * 9 + [3] + [4] * 4), torch.tensor([4, 0, 1, 2, 3, 1, 5, -1, 2**40])
    down, up = ((0.1 * torch.randn(14, size)).to(dtype) for size in (inputs, outputs))
    hidden, output = torch.randn(9, width, inputs), torch.randn(9, width, outputs)
    expected = Kernels(Options(use_hpu_graphs=False)).add_adapters(
        output, hidden, down.float(), up.float(), owners, rows
    )
    torch.testing.assert_close(kernels.add_adapters(output, hidden, down, up, owners, rows), expected)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.add_adapters(output[1:], hidden, down, up, owners, rows)


def refusal(model, folder, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as raised:
        patch.setattr(build, "load_decoder", lambda *_: pytest.fail("the weights were loaded"))
        Generator(model, adapters={"a": folder}, device="cpu", **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "lora_only"}, "_proj.base_layer.bias"),
        ({"r": 257}, "rank 257, above the limit of 256"),
    ],
)
def test_what_needs_a_merge_is_refused_by_name(settings, cause, tmp_path):
    save_with_peft(model := tiny_model("llama", "biased"), tmp_path, **settings)
    assert cause in (message := refusal(model, tmp_path)) and "--peft_model" in message


def test_an_adapter_on_the_latents_expansion_is_refused_and_merges(tmp_path):
    model = tiny_model("deepseek_v3")
    merged = save_with_peft(model, tmp_path, target_modules=["kv_b_proj"]).merge_and_unload()
    assert "kv_b_proj, which latent attention folds" in refusal(model, tmp_path)
    assert not torch.equal(*(each.model.layers[0].self_attn.kv_b_proj.weight for each in (model, merged)))
    check_generator(Generator(model, device="cpu", peft_model=tmp_path), merged, (((9,), 3),))


def test_other_refusals_come_before_the_weights(tmp_path):
    model, file = tiny_model("llama"), tmp_path / "adapter_model.safetensors"
    save_with_peft(model, tmp_path, target_modules=["embed_tokens"])
    assert "base model" in refusal(model, tmp_path, quant_config="maxabs_measure")
    assert "another model" in refusal(tiny_model("gpt2"), tmp_path)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model("olmo", **DIMENSIONS))
    assert "'olmo' has none. Use --peft_model" in refusal(plain, tmp_path)
    tensors = load_file(file)
    save_file({name: each + ("base_layer" in name) for name, each in tensors.items()}, file)
    assert "its own model.embed_tokens.weight" in refusal(model, tmp_path)
    save_file({name: each * 1e7 for name, each in tensors.items()}, file)
    assert "out of the range of torch.float16" in refusal(model, tmp_path, dtype="float16")
    expert = "base_model.model.model.layers.0.block_sparse_moe.experts.0.w1.lora_"
    save_file({f"{expert}A.weight": torch.ones(2, 64), f"{expert}B.weight": torch.ones(100, 2)}, file)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert "a LoRA on the experts" in refusal(tiny_model("mixtral"), tmp_path)


def test_an_adapter_with_other_tokens_is_refused_unless_a_tokenizer_is_given(tmp_path, caplog):
    base, options = str(tmp_path / "base"), Options(device="cpu", adapters={"a": tmp_path / "lora"})
    write_adapter(save_tiny(base), tmp_path / "lora", 2)
    byte_tokenizer().save_pretrained(tmp_path / "lora")
    open_run(options, base)
    byte_tokenizer(["ab"]).save_pretrained(tmp_path / "lora")
    with pytest.raises(InputError, match=r"other tokens than the model's.*--tokenizer"):
        open_run(options, base)
    open_run(options, base, byte_tokenizer())
    assert "other tokens than the given one" in caplog.text


def test_bad_names_get_one_message(tmp_path, capsys):
    for adapters in (["a"], {"": "a"}, {"a": 1}, {"a": ""}):
        with pytest.raises(InputError, match="must map names to folders"):
            Options(adapters=adapters)
    with pytest.raises(InputError, match="the limit is 64"):
        Options(adapters={str(number): "a" for number in range(65)})
    for pairs, message in ((["a"], "takes NAME=PATH"), (["a=b", "a=c"], "'a' twice")):
        assert main(["plan", "any", "--lora_modules", *pairs]) == 2
        assert message in capsys.readouterr().err
    write_adapter(tiny_model("llama"), tmp_path / "a", 2)
    generator, _ = with_adapters(tiny_model("llama"), device="cpu")
    with pytest.raises(InputError, match=r"There is no adapter .* Loaded: wide, late"):
        generator.generate([PROMPT], SamplingParams(adapter=str(tmp_path / "a")))
    with pytest.raises(InputError, match="There is no adapter 'a'"):
        generator.score([(PROMPT, [3])], adapter="a")


def test_the_plan_counts_every_byte_of_the_adapters(tmp_path, capsys):
    model, folders = tiny_model("llama"), {name: tmp_path / name for name in ("all", "first layer", "ends")}
    for name, folder in folders.items():
        save_with_peft(model, folder, **LLAMA[name])
    options, group = Options(device="cpu", use_hpu_graphs=False, adapters=folders), Group()
    for group.rank, group.size in ((0, 1), (2, 3)):
        startup = open_run(options, model, group=group)
        source, held = startup.source, Generator.from_startup(startup).model.parameters()
        layout = Layout(
            source.config, source.family, source.architecture, options, None, None, source.adapters.values()
        )
        assert layout.footprint(group.rank, group.size).weights == sum(each.nbytes for each in held)
    model.config.save_pretrained(tmp_path)
    reports = []
    for flags in ([], ["--lora-modules", f"a={folders['all']}"]):
        assert main(["plan", str(tmp_path), *flags]) == 0
        reports.append(capsys.readouterr().out.partition("To run it:")[0])
    assert reports[0] != reports[1]
