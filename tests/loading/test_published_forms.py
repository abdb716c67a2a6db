"""Checkpoints and tokenizers in the forms in which they are published, which transformers does not write by default."""

import base64
import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from optimum_gen import InputError, SamplingParams
from optimum_gen.loading.source import Source
from optimum_gen.model import registry
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from support.checker import check_generator, tiny_model
from support.plain import Generator

CALLS = (((9,), 3),)
SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]


def check_folder(folder, model):
    """Both our model and the reference that `--verify` loads."""
    generator = Generator.from_pretrained(folder, device="cpu")
    for reference in (model, Source.from_pretrained(str(folder)).load_plain_model()):
        check_generator(generator, reference, CALLS)


@pytest.mark.parametrize("model_type", sorted({"qwen3_5_text", "qwen3_5_moe_text"} & {*registry.model_types()}))
def test_a_text_model_may_keep_the_tensor_names_of_its_wrapper(model_type, tmp_path):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    plain_names = {name.replace("language_model.", ""): each for name, each in tensors.items()}
    renamed = {name.replace("model.", "model.language_model.", 1): each.clone() for name, each in plain_names.items()}
    save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    check_folder(tmp_path, model)


def test_kimi_k2_runs_as_deepseek_v3_without_its_own_code(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    own_code = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "kimi_k2", "auto_map": own_code}))
    check_folder(tmp_path, model)


def test_a_tokenizer_that_is_code_names_the_flag_that_keeps_the_family(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    fields = {"auto_map": {"AutoTokenizer": ["absent.OwnTokenizer", None]}, "tokenizer_class": "OwnTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(fields))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    with pytest.raises(InputError, match="--trust_remote_code_tokenizer"):
        Generator.from_pretrained(tmp_path, device="cpu")


def write_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi"]
    fields = {
        "config": {"pattern": r"\s*\S+|\s+", "default_vocab_size": 265, "default_num_special_tokens": 8},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": each} for rank, each in enumerate(SPECIALS)],
    }
    tiny_model("mistral", vocab_size=265).save_pretrained(folder)
    (folder / "tekken.json").write_text(json.dumps(fields))


def test_a_tekken_file_is_the_tokenizer(tmp_path):
    write_tekken(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}[/INST]")
    if IS_TRANSFORMERS_4:
        with pytest.raises(InputError, match="needs transformers 5"):
            Generator.from_pretrained(tmp_path, device="cpu")
        return
    generator = Generator.from_pretrained(tmp_path, device="cpu")
    [answer] = generator.generate(["hi!"], SamplingParams(choices=["yes", "no"]))
    assert answer.prompt_token_ids == [1, 8 + 256, 8 + ord("!")] and answer.text in ("yes", "no")
    reply = generator.chat([{"role": "user", "content": "hi"}], SamplingParams(max_new_tokens=1))
    assert reply.completion.prompt_token_ids == [1, 3, 8 + 256, 4]
    generator.tokenizer.save_pretrained(tmp_path / "copy")  # as `optimum-gen quantize` does
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "copy").encode("hi!") == answer.prompt_token_ids


class SlowTokenizer(transformers.PreTrainedTokenizer):
    """A token for each byte, behind three special ones, and one for two letters."""

    def __init__(self, style):
        spell = {"byte_level": lambda byte: chr(0x100 + byte), "sentencepiece": "<0x{:02X}>".format}[style]
        self.pieces = [*SPECIALS[:3], *map(spell, range(256))]
        self.data = [b"", b"", b"", *(bytes([byte]) for byte in range(256)), b" a"]
        self.pieces.append(spell(32) + spell(97) if style == "byte_level" else "\u2581a")
        if style == "byte_level":
            self.byte_decoder = {spell(byte): byte for byte in range(256)}
        super().__init__(unk_token="<unk>", bos_token="<s>", eos_token="</s>")

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {piece: token for token, piece in enumerate(self.pieces)}

    def _tokenize(self, text):
        return [self.pieces[3 + byte] for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return self.pieces.index(token)

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def convert_tokens_to_string(self, tokens):
        return b"".join(self.data[self.pieces.index(token)] for token in tokens).decode(errors="replace")


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
def test_a_slow_tokenizer_takes_constraints(style):
    generator = Generator(tiny_model("llama", vocab_size=264), SlowTokenizer(style), device="cpu")
    favoured = {259: 50.0, 1: 60.0, 263: 60.0}  # two letters; a special token; one beyond the vocabulary
    [answer] = generator.generate(["hi"], SamplingParams(regex="\u00e9 a[0-9]", logit_bias=favoured))
    assert (answer.text[:3], answer.token_ids[2], answer.finish_reason) == ("\u00e9 a", 259, "eos")
    schema = {"type": "array", "items": {"enum": ["\u00f6"]}, "minItems": 1, "maxItems": 1}
    [answer] = generator.generate(["hi"], SamplingParams(json_schema=schema))
    assert json.loads(answer.text) == ["\u00f6"]


def test_a_slow_tokenizer_whose_pieces_are_not_understood_takes_no_constraint():
    tokenizer = SlowTokenizer("byte_level")
    del tokenizer.byte_decoder
    generator = Generator(tiny_model("llama", vocab_size=264), tokenizer, device="cpu")
    with pytest.raises(InputError, match="do not spell the text"):
        generator.generate(["hi"], SamplingParams(regex="a"))
