"""Jobs that embed a file."""

import json

import pytest

from optimum_gen.cli.main import main
from support.pooling import add_modules, assert_close, plain_embeddings, save_model, texts_of

TEXTS = texts_of([5, 70, 17, 1, 40, 9])


@pytest.fixture
def model(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    return save_model(tmp_path, "bert")


def run(folder, *flags, file="texts.txt"):
    """The exit status, and the results."""
    output = folder / "vectors.jsonl"
    files = [folder, "--prompt_file", folder / file, "--output_file", output]
    status = main(["generate", *map(str, [*files, "--device", "cpu", *flags])])
    return status, [json.loads(line) for line in output.read_text().splitlines()] if output.exists() else []


def test_a_long_text_fails_alone(tmp_path, model):
    status, results = run(tmp_path)
    assert status == 3 and "has 72 tokens" in results.pop(1)["error"]
    assert_close([each["embedding"] for each in results], plain_embeddings(model, [TEXTS[0], *TEXTS[2:]]))


def test_a_job_truncates_on_request_and_resumes_with_the_same_pooling(tmp_path, model, capsys):
    flags, output = ("--max_input_tokens", 22, "--resume"), tmp_path / "vectors.jsonl"
    assert run(tmp_path, *flags)[0] == 0
    lines = output.read_text().splitlines(keepends=True)
    output.write_text("".join(lines[:2]) + lines[2][:-100])
    status, results = run(tmp_path, *flags)
    kept = [" ".join(text.split()[:20]) for text in TEXTS]
    assert status == 0 and [each.get("truncated_prompt", each["prompt"]) for each in results] == kept
    assert_close([each["embedding"] for each in results], plain_embeddings(model, kept))

    output.write_text("".join(lines[:2]))
    add_modules(tmp_path, {"pooling_mode_cls_token": True})
    assert run(tmp_path, *flags)[0] == 2 and "task or pooling" in capsys.readouterr().err


def test_a_flag_for_generating_is_refused(tmp_path, model, capsys):
    assert run(tmp_path, "--use_chat_template") == (2, []) and "loaded to embed" in capsys.readouterr().err


def test_openais_batch_format(tmp_path, model):
    call = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS[2:]}}
    (tmp_path / "calls.jsonl").write_text(json.dumps(call))
    status, [result] = run(tmp_path, file="calls.jsonl")
    assert status == 0
    assert_close([each["embedding"] for each in result["response"]["body"]["data"]], plain_embeddings(model, TEXTS[2:]))
