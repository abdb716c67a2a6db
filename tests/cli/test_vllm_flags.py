"""vLLM's command lines and config files, as `optimum-gen serve` reads them."""

import json
import random
import re

import pytest
import yaml

from optimum_gen import InputError
from optimum_gen.cli import config_file, generate, model_flags, serve, tensor_parallel
from optimum_gen.cli.main import main


def parsed(*arguments):
    return serve.parse(list(map(str, arguments)))


def values(*arguments):
    return {
        name: value for name, value in vars(parsed(*arguments)).items() if not name.startswith(("config", "needless"))
    }


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "server.yaml").write_text(text)
        return str(path)

    return write


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32k", "--max_length 32000"),
        ("--max-model-len=32K", "--max_length 32768"),
        ("--max_model_len 25.6k", "--max_length 25600"),
        ("--max_length 9 --max-model-len -1", ""),
        ("--max-model-len auto --max_length 9", "--max_length 9"),
        ("--max-num-seqs 4 --max-num-batched-tokens 1K", "--batch_size 4 --prefill_chunk 1024"),
        ("--block-size 16 --gpu-memory-utilization .9", "--page_size 16 --memory_utilization 0.9"),
        ("--enable-prefix-caching", "--prefix_caching"),
        ("--no-enable-prefix-caching", "--no-prefix_caching"),
        ("--enforce-eager", "--no-use_hpu_graphs"),
        ("--no-enforce-eager", "--use_hpu_graphs"),
        ("--dtype half", "--dtype float16"),
        ("--dtype=float --device auto --task auto", "--dtype float32"),
        ("--revision v2 --hf-token t", "--model_revision v2 --token t"),
        ("--generation-config vllm", "--ignore_generation_config all"),
        ("--generation-config auto -dp 1", ""),
        ("-dp 2 -tp 4", "--replicas 2 --tensor_parallel_size 4"),
        ("--enable-expert-parallel", "--parallel_strategy ep"),
        ("--trust-remote-code --no-trust-remote-code", ""),
        ("--allowed-media-domains a.example b.example", "--allowed_image_hosts a.example b.example"),
        ("--enable-prompt-tokens-details --language-model-only", "--report_cached_tokens --skip_vision"),
        ("--enable-auto-tool-choice --tool-call-parser llama3_json --kv-cache-dtype=auto -pp 1", ""),
    ],
)
def test_vllms_flags_mean_what_ours_do(theirs, ours):
    assert values("m", *theirs.split()) == values("m", *ours.split())


def test_vllms_json_forms():
    args = parsed("--model", "m", "--allowed-origins", '["*"]', "--lora-modules", '{"name": "a", "path": "x=y"}', "b=z")
    assert serve.read_settings(args).allowed_origins == ["*"]
    assert serve.read_options(args).adapters == {"a": "x=y", "b": "z"}


def test_other_spellings_make_no_abbreviation_ambiguous():
    args = generate.build_parser().parse_args(["--max_n", "3", "--max-num-seqs", "2", "--prompt", "--model x", "-5"])
    assert (args.max_new_tokens, args.batch_size, args.prompt) == (3, 2, ["--model x", "-5"])


@pytest.mark.parametrize("number", ["1.5K", "1.5", "k", "3 k", "1e3", "0k"])
def test_a_number_that_is_not_clearly_whole_is_refused(number):
    with pytest.raises(InputError, match="whole number"):
        parsed("m", "--max-model-len", number)


def test_all_flags_without_a_counterpart_are_named_at_once(capsys):
    flags = "--swap-space 4 --max-model-len 9 --kv-cache-dtype fp8 -q awq --uds=/x --speculative-config.model d -pp 2"
    assert main(["serve", "m", *flags.split()]) == 2
    lines = capsys.readouterr().err.splitlines()
    named = [re.search(r"-[\w.-]+", line)[0] for line in lines]
    assert named == ["--swap-space", "--kv-cache-dtype", "-q", "--uds", "--speculative-config.model", "-pp"]
    assert "only be auto" in lines[1] and "--quant_config" in lines[1] and "--assistant_model" in lines[4]


def test_a_second_api_key_is_neither_printed_nor_taken_for_the_model(config, capsys):
    for model in (["m"], ["--config", config("model: m")]):
        assert main(["serve", *model, "--api-key", "one", "a-secret", "--port", "0"]) == 2
        message = capsys.readouterr().err
        assert "--api_key_file" in message and "secret" not in message
    assert values("--api_key", "one", "m") == values("m", "--config", config("api-key: [one]"))


@pytest.mark.parametrize(
    ("line", "in_config", "names"),
    [
        ("--served_model_name a org/model", "port: 0", ["a"]),
        ("--served-model-name a b org/model --port 0", "port: 0", ["a", "b"]),
        ("--served_model_name a b --api_key key org/model", "port: 0", ["a", "b"]),
        ("org/model --served_model_name a b", "port: 0", ["a", "b"]),
        ("--served_model_name a b --model org/model", "port: 0", ["a", "b"]),
        ("--served_model_name a b", "model: org/model", ["a", "b"]),
        ("--served_model_name a org/model", "served_model_name: [b, c]", ["a"]),
    ],
)
def test_the_model_may_follow_its_served_names(config, line, in_config, names):
    args = parsed(*line.split(), "--config", config(in_config))
    assert (model_flags.model_name(args), serve.read_settings(args).model_names) == ("org/model", names)


def test_a_served_name_of_a_config_is_never_taken_for_the_model(config):
    with pytest.raises(InputError, match="Name one model"):
        serve.read_options(parsed("--config", config("served_model_name: [a, b]")))


def test_a_config_of_vllms_equals_its_command_line(config):
    path = config(
        """
        model: org/model  # a comment
        host: "127.0.0.1"
        port: 6379
        uvicorn-log-level: "info"
        tensor-parallel-size: 2
        max-model-len: 32_768
        served-model-name: [&first 1.10, no, "-x"]
        revision: *first
        enable-prefix-caching: false
        enforce-eager: yes
        trust-remote-code: false
        enable-auto-tool-choice: true
        tool-call-parser: hermes
        quantization: null
        tokenizer: None
        lora-modules:
          - {name: a, path: x, base_model_name: org/model}
          - b=y
        """
    )
    args = parsed("--config", path)
    assert (args.served_model_name, args.model_revision) == (["1.10", "no", "-x"], "1.10")
    flags = "--model org/model --port 6379 -tp 2 --max_length 32768 --no-prefix_caching --no-use_hpu_graphs"
    same = parsed(*flags.split(), "--lora_modules", "a=x", "b=y")
    assert serve.read_options(args) == serve.read_options(same)
    assert (args.port, args.tensor_parallel_size, args.tokenizer) == (6379, 2, None)


def test_the_command_line_wins_wherever_it_stands(config):
    path = config(
        "model: a\nport: 1\ndtype: float32\nallowed_origins: ['*']\nlog_prompts: true\nmax_length: 9\nmax_queue: 5"
    )
    flags = ["--port", 8000, "--bf16", "--allowed_origins", "http://x", "--no-log-prompts", "--max-model-len=auto"]
    expected = values("b", *flags, "--max_queue", 5)
    assert values("b", *flags, "--config", path) == values("b", f"--config={path}", *flags) == expected


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ("port: 1\nprot: 2", 2, "There is no prot here."),
        ("\nmax_lenght: 2", 2, "Did you mean max_length?"),
        ("max_l: 2", 1, "There is no max_l"),
        ("port: 1\n\nport: 1", 3, "repeats the setting of line 1"),
        ("max_length: 8\nmax-model-len: 9", 2, "repeats the setting of line 1"),
        ("port: eighty", 1, "port: expected a whole number"),
        ("port: true", 1, "whole number"),
        ("port: [1, 2]", 1, "takes one value"),
        ("host: {a: b}", 1, "plain values"),
        ("dtype: int3", 1, "invalid choice"),
        ("log_prompts: maybe", 1, "true or false"),
        ("kv-cache-dtype: fp8", 1, "can only be auto"),
        ("api_key:\nport: 1", 1, "has no value"),
        ("api-key: [a, secret]", 1, "use api_key_file"),
        ("api_keys: [a, secret]", 1, "api_keys: KEY,KEY"),
        ("api_key: null", 1, "is empty"),
        ("api_key_file: []", 1, "is empty"),
        ("config: other.yaml", 1, "cannot be set"),
        ("help: true", 1, "cannot be set"),
        ("port: 1\nhost:\xa0a\ndtype: auto", 2, "no-break space"),
        ("- port", 1, "expected lines"),
        ("port: 1\n<<: {host: a}", 2, "name of a flag"),
        ("port: 1\n? [a]\n: b", 2, "name of a flag"),
        ("port: 1\napi_key: secret: x", 2, "not YAML"),
        ("port: 1\napi_key:secret\nhost: a", 2, "not YAML"),
        ("port: 1\napi_key: *secret", 2, "not YAML"),
        ("port: 1\n---\nport: 2", 2, "single document"),
        ("port: 1\nhost: \x07", 2, "control character"),
        ("host: !!python/object/apply:os.getcwd []", 1, "no YAML tag"),
        ("allowed_origins: &a [*a]", 1, "plain values"),
        ("lora_modules: [{name: [a], path: b}]", 1, "a name and a path"),
        ("host: " + "[" * 50_000, 1, "at most 8 levels"),
        ("a: &a x\nb: [" + "*a, " * 65 + "]", 2, "at most 64 aliases"),
        ("a: [" + "x, " * 5000 + "]", 1, "at most 4,096 keys and values"),
        ("port: 1\nmemory_utilization: 2", 2, "at most 1"),
        ("port: 1\nallowed-origins: [http://x/]", 2, "--allowed_origins takes"),
        ("port: 1\nssl-keyfile: k.pem\nssl-certfile: c.pem", 2, "No such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_config_is_refused_with_its_line(config, capsys, text, line, problem):
    path = config(text)
    assert main(["serve", "no-such-folder", "--config", path]) == 2
    message = capsys.readouterr().err
    assert re.search(rf"{re.escape(path)}, line {line}\b", message) and problem in message
    assert "secret" not in message


def test_all_faults_of_a_config_are_named_at_once(config):
    with pytest.raises(InputError, match=r"line 1: .*\n.*line 3: .*preempted.*\n.*line 4: port"):
        parsed("--config", config("a: 1\nhost: h\nswap-space: 4\nport: -1"))


def test_a_config_may_not_be_empty_huge_or_missing(config):
    with pytest.raises(InputError, match="holds no setting"):
        parsed("m", "--config", config("# nothing yet\n"))
    with pytest.raises(InputError, match="too large"):
        parsed("--config", config("#" * (config_file.MAX_CHARACTERS + 1)))
    with pytest.raises(InputError, match="Cannot read"):
        parsed("--config", "no-such.yaml")


def test_any_text_in_a_config_stays_that_text(config):
    rng = random.Random(0)
    pieces = ["--port", "-", "=", " ", "#", ": ", "é", "'", '"', "\n", "null", "1.0", "no", "*", "!", "{", "%", "x"]
    parser = serve.build_parser()
    for _ in range(40):
        texts = ["".join(rng.choices(pieces, k=3)) + "x" for _ in range(3)]
        given = {"chat_template": texts[0], "served_model_name": texts[1:]}
        settings = config_file.read_config(parser, config(rng.choice([yaml.safe_dump, json.dumps])(given)))
        assert {name: setting.value for name, setting in settings.items()} == given


def test_tensor_parallel_size_fits_the_launcher_and_the_replicas(monkeypatch):
    assert tensor_parallel.settle(parsed("m", "-tp", 2)) and not tensor_parallel.settle(parsed("m", "-tp", 1))
    assert not tensor_parallel.settle(args := parsed("m", "-tp", 2, "--replicas", 3)) and args.ranks_per_replica == 2
    with pytest.raises(InputError, match="--ranks_per_replica differs"):
        tensor_parallel.settle(parsed("m", "-tp", 2, "--replicas", 3, "--ranks_per_replica", 4))
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert not tensor_parallel.settle(parsed("m", "-tp", 2))
    with pytest.raises(InputError, match="the launcher has started 2"):
        tensor_parallel.settle(parsed("m", "-tp", 4))
