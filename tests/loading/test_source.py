"""Bad models: each gets one message and exit 2. The `case_*` functions run in a child that knows only a mock Hub."""

import collections
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import shutil
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from standin.child import WITHOUT_STAND_IN, Launch
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen import InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.loading.files import ModelFiles
from optimum_gen.loading.repository import KEEPS_LISTINGS
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.startup.local import open_run
from support.checker import plain_greedy
from support.checkpoints import save_tiny
from support.plain import Generator

TOKEN = "hf_madeUpForThisTest"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"
UP = "model.layers.1.mlp.up_proj.weight"


def generate(model, *flags):
    """The command's exit status, and all that it printed."""
    arguments = [str(model), "--device", "cpu", "--prompt", "Hi", "--max_new_tokens", "2", "--stream", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return main(["generate", *arguments]), printed.getvalue()


def refusal(model, *flags):
    status, printed = generate(model, *flags)
    assert status == 2 and TOKEN not in printed, printed
    [message] = [line for line in printed.splitlines() if line.startswith("error: ")]
    assert printed.rstrip().endswith(message), "the message must be one line, and the last"
    return message


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, save_tiny(folder)


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "model"))


def remove(name):
    return lambda folder: (folder / name).unlink()


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def halve(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def configure(file="config.json", **fields):
    return lambda folder: (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))


def store(changes):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
        save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")

    return damage


def pickle_as(wrap, **keywords):
    def convert(folder):
        torch.save(wrap(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin", **keywords)
        (folder / "model.safetensors").unlink()

    return convert


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def become(model_type):
    return lambda folder: AutoConfig.for_model(model_type).save_pretrained(folder)


INDEX = "model.safetensors.index.json"
FAULTS = {
    "no config": ([remove("config.json")], "has no config.json"),
    "cut config": ([halve("config.json")], "config.json cannot be read"),
    "config is a list": ([write("config.json", "[]")], "must hold a JSON object"),
    "no model type": ([write("config.json", "{}")], "names no model_type"),
    "unknown type": ([configure(model_type="nonesuch")], "'nonesuch' is unknown to transformers"),
    "adapter": ([remove("config.json"), write("adapter_config.json", "{}")], "--peft_model"),
    "encoder": ([become("bert")], "loaded to embed, and cannot generate"),
    "encoder-decoder": ([become("t5")], "is an encoder-decoder"),
    "images": ([become("vit")], "of another kind"),
    "quantized": ([configure(quantization_config={"quant_method": "hqq"})], "quant_method='hqq'"),
    "not causal": ([configure(is_causal=False)], "is_causal"),
    "layers that differ": ([configure(per_layer_config={"1": {"intermediate_size": 50}})], "per_layer_config"),
    "weights named outside": ([configure(transformers_weights="../x.safetensors")], "transformers_weights"),
    "named weights missing": ([configure(transformers_weights="x.safetensors")], "x.safetensors"),
    "adapter with a config": ([remove("model.safetensors"), write("adapter_config.json", "{}")], "--peft_model"),
    "no heads": ([configure(num_attention_heads=0)], "num_attention_heads in"),
    "no layers": ([configure(num_hidden_layers=0)], "num_hidden_layers in"),
    "negative size": ([configure(vocab_size=-1)], "vocab_size in"),
    "size as text": ([configure(hidden_size="64")], "hidden_size in"),
    "uneven heads": ([configure(num_key_value_heads=3)], "do not divide"),
    "zero theta": ([configure(rope_parameters={"rope_type": "default", "rope_theta": 0})], "rope_theta in"),
    "negative epsilon": ([configure(rms_norm_eps=-1.0)], "rms_norm_eps in"),
    "unknown activation": ([configure(hidden_act="wobble")], "wobble"),
    "cut generation config": ([halve("generation_config.json")], "generation_config.json cannot be read"),
    "eos as text": ([configure("generation_config.json", eos_token_id="</s>")], "eos_token_id"),
    "cut tokenizer": ([halve("tokenizer.json")], "Cannot read the tokenizer"),
    "cut tokenizer config": ([halve("tokenizer_config.json")], "Cannot read the tokenizer"),
    "half a tokenizer": ([remove("tokenizer.json")], "the tokenizer of"),
    "no tokenizer": ([remove("tokenizer.json"), remove("tokenizer_config.json")], "without a tokenizer"),
    "tokenizer pointer": ([write("tokenizer.json", LFS_POINTER)], "git lfs pull"),
    "no weights": ([remove("model.safetensors")], "lacks the weights"),
    "cut weights": ([halve("model.safetensors")], "download was cut short"),
    "empty weights": ([write("model.safetensors", "")], "download was cut short"),
    "weights pointer": ([write("model.safetensors", LFS_POINTER)], "git lfs pull"),
    "missing shard": ([shard, remove("part-1.safetensors")], "lacks part-1.safetensors"),
    "cut shard": ([shard, halve("part-1.safetensors")], "part-1.safetensors cannot be read"),
    "cut index": ([shard, halve(INDEX)], "index.json cannot be read"),
    "index leaves the folder": ([shard, configure(INDEX, weight_map={UP: "../other"})], "must name files of the model"),
    "missing weight": ([store({UP: None})], UP),
    "untied head missing": ([store({"lm_head.weight": None})], "lm_head.weight"),
    "misshapen weight": ([store({UP: torch.zeros(3, 64)})], "has shape [3, 64]"),
    "integer weight": ([store({UP: torch.zeros(100, 64, dtype=torch.int8)})], "is quantized"),
    "more layers than stored": ([configure(num_hidden_layers=3)], "lacks weights"),
    "pickled object": ([pickle_as(lambda tensors: tensors | {"folder": Path("x")})], "more than tensors"),
    "training state": ([pickle_as(lambda tensors: {"model": tensors, "step": 3})], "such as 'model'"),
    "pickled list": ([pickle_as(list)], "not tensors by name"),
    "cut pickle": ([pickle_as(dict), halve("pytorch_model.bin")], "download was cut short"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_folder_is_refused(folder, fault):
    damages, expected = FAULTS[fault]
    for damage in damages:
        damage(folder)
    assert expected.lower() in refusal(folder).lower()


@pytest.mark.parametrize("fault", ["missing weight", "misshapen weight", "pickled object", "cut weights"])
def test_the_plain_model_never_has_random_weights(folder, fault):
    FAULTS[fault][0][0](folder)
    with pytest.raises(InputError, match=f"{UP}|more than tensors|cut short"):
        Source.from_pretrained(str(folder)).load_plain_model()


def name_in_config(folder):
    shutil.copy(folder / "model.safetensors", folder / "chosen.safetensors")
    store({UP: torch.zeros(100, 64)})(folder)
    configure(transformers_weights="chosen.safetensors")(folder)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_chat_template_is_found(folder, file):
    write(file, '{"chat_template": "own"}')(folder)
    assert Source.from_pretrained(str(folder)).tokenizer.chat_template != "own"
    remove("chat_template.jinja")(folder)
    assert Source.from_pretrained(str(folder)).tokenizer.chat_template == "own"


def test_trusted_code_that_picks_tokens_is_refused(folder):
    (folder / "custom_generate").mkdir()
    write("custom_generate/generate.py", "def generate(model): ...")(folder)
    assert Source.from_pretrained(str(folder)).family is not None
    with pytest.raises(InputError, match=r"custom_generate/generate\.py.*leave out --trust_remote_code"):
        Source.from_pretrained(str(folder), trust_remote_code=True)


@pytest.mark.parametrize(
    "convert", [name_in_config, shard, pickle_as(dict), pickle_as(dict, _use_new_zipfile_serialization=False)]
)
def test_every_weight_format_gives_the_same_tokens(original, folder, convert):
    convert(folder)
    params = SamplingParams(max_new_tokens=4, ignore_eos=True)
    [completion] = Generator.from_pretrained(folder, device="cpu").generate([[5, 6, 7]], params)
    assert completion.token_ids == plain_greedy(original[1], [5, 6, 7], 4)


def test_one_load_builds_one_meta_model_and_leaves_it_whole(folder):
    configure(name_of_this_test="no other config is like it")(folder)
    with mock.patch.object(AutoModelForCausalLM, "from_config", wraps=AutoModelForCausalLM.from_config) as built:
        for _ in range(2):
            Generator.from_pretrained(folder, device="cpu")
    assert built.call_count == 1


def test_a_changed_config_gets_its_own_meta_model(folder):
    files = ModelFiles(str(folder))
    config = files.read_config()
    config.num_hidden_layers = 1
    assert len(files.skeleton(config).model.layers) == 1


@pytest.mark.parametrize(("cap", "given", "length"), [(24, None, 24), (24, 32, 32), (10**9, None, None)])
def test_the_length_cap_is_settled_before_the_weights(folder, cap, given, length):
    startup = open_run(Options(device="cpu", max_length_cap=cap, max_length=given), str(folder))
    length = length or startup.source.architecture.context_length
    assert startup.options.max_length == startup.device.options.max_length == startup.processor.max_length == length


def test_a_token_that_cannot_be_sent_is_not_quoted(folder):
    assert "Copy it again" in refusal(folder, "--token", f"{TOKEN}\nmore")


class MockHub(BaseHTTPRequestHandler):
    """Serves one folder as the repository `test/<behaviour>`."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        self.server.downloads[self.path] += 1
        for half in (body[: len(body) // 2], body[len(body) // 2 :]):
            self.wfile.write(half)
            time.sleep(0.1 if "/slow/" in self.path else 0)  # so that downloads overlap

    def answer(self):
        with (self.server.folder.parent / "requests").open("a") as log:
            print(self.path, file=log)
        _, owner, behaviour, _, revision, file, *_ = [*self.path.split("/", 5), "", "", ""]
        path, credentials = self.server.folder / file, self.headers.get("Authorization", "")
        commit = ("b" if behaviour == "moving" and file != "config.json" else "a") * 40
        if owner == "api" and commit in file:  # the files of a commit, as either version of the client asks
            names = [each.name for each in self.server.folder.iterdir() if each.is_file()]
            tree = [{"type": "file", "path": name, "size": 0, "oid": name} for name in names]
            info = {"id": "test", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
            return self.reply(200, {}, json.dumps(tree if file.startswith("tree") else info).encode())
        if owner != "test":
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if behaviour == "unknown":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if behaviour == "gated" and TOKEN not in credentials:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if behaviour == "expired":
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if behaviour == "limited":
            return self.reply(429, {"Retry-After": "0"})
        if behaviour == f"forbids-{file}":
            return self.reply(403, {"X-Error-Message": "No such permission"})
        if behaviour == "echo" and self.command == "GET":
            return self.reply(418, {}, reason=f"Bad header {credentials}")
        if revision not in ("main", commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if behaviour == "mirror" and not path.is_file():
            return self.reply(404, {})
        if not path.is_file() or (behaviour == "partial" and file == "part-1.safetensors"):
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    def reply(self, status, headers, body=b"", reason=None):
        self.send_response(status, reason)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


LAUNCH = Launch("hub", __file__, timeout=600, **WITHOUT_STAND_IN)


@pytest.fixture(scope="module")
def hub(original, tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.folder, server.downloads = Path(shutil.copytree(original[0], home / "served")), collections.Counter()
        shard(server.folder)
        save_tiny(server.folder / "inner/most", num_hidden_layers=1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        LAUNCH.variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "cache",
            "HF_HUB_OFFLINE": 0,
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        yield server
        server.shutdown()


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases())
def test_on_a_mock_hub(hub, launch, case):
    launch.check(case)


def test_ranks_that_start_together_download_each_shard_once(hub):
    LAUNCH.check("test_source.case_ranks_fetch_together")
    by_commit = f"/test/slow/resolve/{'a' * 40}"  # which only the download of all shards at once asks for
    assert [hub.downloads[f"{by_commit}/part-{number}.safetensors"] for number in (0, 1)] == [1, 1]


def case_ranks_fetch_together():
    served = load_file(Path(os.environ["HF_HOME"]) / "served/part-0.safetensors")

    def fetch():
        checkpoint = ModelFiles("test/slow").open_checkpoint()
        assert all(torch.equal(checkpoint.tensor(name), tensor) for name, tensor in served.items())

    ranks = [multiprocessing.get_context("fork").Process(target=fetch, daemon=True) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]


def case_unknown_model():
    assert "neither a local folder nor a model on the Hub" in refusal("test/unknown", "--token", TOKEN)
    assert "neither a local folder nor a model on the Hub" in refusal("./no/such/folder")


def case_gated_model():
    assert "is gated" in refusal("test/gated")
    status, printed = generate("test/gated", "--token", f"{TOKEN}\n", "--verbose")
    assert status == 0 and TOKEN not in printed, printed


def case_expired_token():
    assert "did not accept the token" in refusal("test/expired", "--token", TOKEN)


def case_the_hubs_own_refusal():
    with mock.patch("time.sleep"):  # the client waits between its tries
        assert "answered 429 (Too Many Requests)" in refusal("test/limited")
    for file in ("config.json", "generation_config.json", "part-1.safetensors"):
        assert f"answered 403 (No such permission) for {file}" in refusal(f"test/forbids-{file}")
    assert generate("test/forbids-adapter_config.json")[0] == 0


def case_a_mirror_says_only_404_of_an_optional_file():
    assert Generator.from_pretrained("test/mirror", task="embed", device="cpu").embed("a")


def case_a_cached_model_asks_only_whether_it_has_changed():
    log = Path(os.environ["HF_HOME"]) / "requests"
    first = Generator.from_pretrained("test/again", device="cpu")
    log.write_text("")
    second = Generator.from_pretrained("test/again", device="cpu")
    asked = [path for path in log.read_text().split() if "test/again" in path]
    assert [path for path in asked if "/resolve/" in path] == ["/test/again/resolve/main/config.json"]
    assert len(asked) == 1 or not KEEPS_LISTINGS, asked
    assert second.tokenizer.backend_tokenizer.to_str() == first.tokenizer.backend_tokenizer.to_str()

    settings = Path(huggingface_hub.try_to_load_from_cache("test/again", "tokenizer_config.json"))
    settings.unlink()
    assert Source.from_pretrained("test/again").tokenizer.eos_token == "</s>" and settings.is_file()


def case_subfolder():
    assert "--subfolder" in refusal("test/whole/inner")
    source = Source.from_pretrained("test/whole", subfolder="inner/most")
    assert source.tokenizer.eos_token == "</s>" and len(source.load_plain_model().model.layers) == 1


def case_wrong_revision():
    assert "has no revision 'v9'" in refusal("test/whole", "--model_revision", "v9")


def case_missing_shard():
    assert "lacks part-1.safetensors" in refusal("test/partial")


def case_files_of_two_commits_are_never_mixed():
    assert "changed on the Hub" in refusal("test/moving")


def case_token_quoted_by_the_server():
    assert "Bearer ***" in refusal("test/echo", "--token", TOKEN)
    with mock.patch.dict(os.environ, HF_TOKEN=TOKEN), pytest.raises(InputError, match=r"Bearer \*\*\*") as raised:
        Source.from_pretrained("test/echo")
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def case_offline():
    assert generate("test/cached")[0] == 0
    snapshot = Path(huggingface_hub.try_to_load_from_cache("test/cached", "config.json")).parent
    with mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True):
        getattr(huggingface_hub.utils, "reset_sessions", list)()  # before 1.0, a session keeps its mode
        assert "is not in the cache" in refusal("test/never-fetched")
        status, printed = generate("test/cached")
        assert status == 0 and "cannot be reached" not in printed, printed
        (snapshot / "generation_config.json").unlink()
        assert "generation_config.json of test/cached is not in the cache" in refusal("test/cached")
        assert generate(str(snapshot))[0] == 0
        (snapshot / "generation_config.json").write_text("{}")
        (snapshot / "part-0.safetensors").unlink()
        assert "The cache lacks part-0.safetensors" in refusal("test/cached")
