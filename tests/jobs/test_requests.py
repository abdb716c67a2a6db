"""Records with the server's names for settings, and OpenAI's batch files."""

import functools
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import transformers
from jobs.test_resume import FIRST_SETTINGS, change_one_weight, edit
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from optimum_gen.cli.main import main
from optimum_gen.errors import InputError
from optimum_gen.jobs.fields import Columns
from optimum_gen.jobs.records import read_records
from optimum_gen.jobs.spool import Spool
from optimum_gen.text.conversation import Chat
from support.checker import plain_greedy
from support.checkpoints import byte_tokenizer, save_tiny
from support.interrupting import interrupted_job

TOKENIZER = byte_tokenizer()
CHAT = [{"role": "user", "content": "Hi"}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": FLAG}}]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny(tmp_path / "model", max_position_embeddings=2048)


def write(rows):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "in.jsonl"


def run(rows, flags="", output="out.jsonl"):
    usual = f"generate model -d cpu --prompt_file {write(rows)} --output_file {output} --resume"
    return main([*usual.split(), *flags.split()])


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def call(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": {"model": "tiny"} | body}


def test_a_chats_stop_string_and_thinking_budget_know_its_reasoning():
    Path("thinks.jinja").write_text("{{ messages[0].content }}{# </think> #}<think>")
    row = {"messages": CHAT, "stop": "x", "thinking_token_budget": 2, "include_stop_str_in_output": True}
    row["allowed_token_ids"] = TOKENIZER.encode("x", add_special_tokens=False)
    assert run([row], "--chat_template thinks.jinja") == 0
    assert [(each["text"], each["finish_reason"]) for each in lines()] == [("xx</think>x", "end_string")]


def test_the_servers_names_are_announced_and_can_be_kept_as_data(caplog):
    row = {"prompt": "a", "Max Tokens": 3, "stop": "x", "choices": ["A", "B"], "model": "gpt", "regex": "[12]"}
    [record] = read_records(write([row]))
    assert (record.settings, record.columns) == ({"max_new_tokens": 3, "end_strings": "x"}, None)
    assert "names them as data: 'max_tokens', 'stop'" in caplog.text
    [record] = read_records("in.jsonl", columns=Columns(["stop", "max_tokens"]))
    assert (record.settings, record.columns) == ({}, {"Max Tokens": 3, "stop": "x"})
    [record] = read_records("in.jsonl", columns=Columns([]))
    assert record.columns == {"choices": ["A", "B"], "model": "gpt", "regex": "[12]"}
    [record] = read_records("in.jsonl", column_name="regex", columns=Columns([]))
    assert (record.prompt, record.columns["prompt"]) == ("[12]", "a")
    [record] = read_records(write([{"id": 1, "grammar": "the only text"}]))
    assert record.prompt == "the only text"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}], "its max_tokens and its max_new_tokens differ"),
        ([{"prompt": "a", "structured_outputs": {"xml": "a"}}], "one of the keys json, regex"),
        ([{"prompt": "a", "model": "other"}], "'other' is none of base, sql"),
        ([call("a", "completions"), call("a", "responses")], "line 2: its custom_id 'a' is that of line 1 too"),
        ([{"method": "POST", "url": "/v1/responses", "body": {}}], "line 1: .* needs a custom_id"),
        ([call("a", "completions"), {"prompt": "b"}], "line 2: .* needs a custom_id"),
    ],
)
def test_refused_records(rows, message):
    with pytest.raises(InputError, match=message):
        list(read_records(write(rows), columns=Columns(models={"base": None, "sql": "sql"})))


def test_constraints_and_tools_give_the_same_lines_in_any_batch(capsys):
    rows = [
        {"prompt": "a", "topic": "flag's"},
        {"prompt": "a", "structured_outputs": {"regex": "[12]"}},
        {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": FLAG}}},
        {"messages": CHAT, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ]
    rows[3]["response_format"] = {"type": "text"}  # in place of the flag's schema
    Path("schema.json").write_text('{"enum": ["yes"]}')
    flags = "--json_schema schema.json --max_new_tokens 200 --do_sample --keep_columns"
    assert run(rows, flags) == run(rows, f"{flags} --batch_size 3", "other.jsonl") == 0
    assert lines() == lines("other.jsonl")
    by_flag, by_regex, by_format, by_tool = lines()
    assert (json.loads(by_flag["text"]), by_flag["columns"]) == ("yes", {"topic": "flag's"})
    assert by_regex["text"] in ("1", "2")
    [made] = by_tool["message"]["tool_calls"]
    assert json.loads(by_format["text"]).keys() == json.loads(made["function"]["arguments"]).keys() == {"on"}

    Path("turns.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}")
    assert run(rows, f"{flags} --chat_template turns.jinja") == 2
    assert "What differs: chat template" in capsys.readouterr().err
    assert run([*rows[:3], rows[3] | {"tool_choice": "none"}], flags) == 2
    Path("schema.json").write_text('{"enum": ["no"]}')
    assert run(rows, flags) == 2
    assert re.search("record of prompt 4.*begun with json_schema", capsys.readouterr().err, re.DOTALL)


def test_a_record_chooses_its_adapter_and_resuming_notices_a_change(model, capsys):
    import peft

    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), lora)
    tuned.save_pretrained("lora")
    rows = [{"prompt": "a"}, {"prompt": "a", "model": "model"}, {"prompt": "a", "model": "sql"}]
    flags = "--lora_modules sql=lora --adapter sql --max_new_tokens 5 --ignore_eos --batch_size 2"
    assert run(rows, flags) == 0
    adapted, plain = (plain_greedy(each, TOKENIZER.encode("a"), 5) for each in (tuned, model))
    assert adapted != plain
    assert [each["token_ids"] for each in lines()] == [adapted, plain, adapted]
    change_one_weight("lora/adapter_model.safetensors")
    assert run(rows, flags) == 2
    assert "What differs: adapters" in capsys.readouterr().err


def test_the_first_releases_data_does_not_become_a_setting_halfway():
    rows = [{"prompt": prompt, "max_tokens": 1} for prompt in "ab"]
    Path("out.jsonl").write_text('{"id": 1, "prompt": "a", "text": "", "token_ids": [], "finish_reason": "eos"}\n')
    settings = {"model": os.path.realpath("model"), **FIRST_SETTINGS}
    Path("out.jsonl.pending").write_text(json.dumps({"format_version": 1, "settings": settings}) + "\n")
    assert run(rows, "--max_new_tokens 3 --same_model") == 0
    assert run([*rows, rows[0]], "--max_new_tokens 3") == 0  # today's record remembers that
    assert [each["completion_tokens"] for each in lines()[1:]] == [3, 3]


def test_a_chat_without_a_budget_runs_to_its_end():
    edit("model/config.json", max_position_embeddings=160)
    edit("model/generation_config.json", suppress_tokens=[TOKENIZER.eos_token_id])
    assert run([{"messages": CHAT}, {"prompt": "a"}]) == 0
    chat, text = lines()
    assert (chat["prompt_tokens"] + chat["completion_tokens"], text["completion_tokens"]) == (160, 100)


def test_a_job_counts_the_answers_that_were_cut(capsys):
    rows = [{"prompt": "a", "max_tokens": 1}, {"prompt": "b", "structured_outputs": {"choice": ["x"]}}]
    assert run(rows) == 0
    assert "1 of 2 answers were cut" in capsys.readouterr().err
    assert run([*rows, rows[0]]) == 0
    assert "2 of 3 answers were cut" in capsys.readouterr().err
    bodies = {
        "/v1/completions": {"prompt": "a", "max_tokens": 1},
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
    }
    calls = [{"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items()]
    assert run(calls, output="calls.jsonl") == 0
    assert "3 of 3 answers were cut" in capsys.readouterr().err


def test_a_record_that_is_too_deep_to_keep_is_refused():
    deep = functools.reduce(lambda inner, _: [inner], range(100_000), [])
    with pytest.raises(InputError, match="Record 2 is nested too deeply"):
        Spool([[], deep])


def test_beams_that_never_fit_the_cache_fail_alone():
    rows = ["a", {"prompt": "b", "num_beams": 4, "max_new_tokens": 60}, "c"]
    assert run(rows, "--batch_size 4 --page_size 16 --cache_tokens 128 --max_length 64 --max_new_tokens 2") == 3
    assert ["cache_tokens" in each.get("error", "") for each in lines()] == [False, True, False]


def test_openais_batch_file_is_answered_in_order_and_resumes(model, capsys):
    rows = [
        call("chat", "chat/completions", messages=CHAT, max_tokens=9, temperature=0),
        call("drawn", "completions", prompt=["a", "b"], n=2, max_tokens=4),
        call("bad", "chat/completions", messages=CHAT, temperature=-1),
        call("response", "responses", input="Hi", max_output_tokens=9, temperature=0),
        call("scored", "completions", prompt="abc", max_tokens=0, echo=True, logprobs=0),
        call("url", "moderations", input="a"),
        call("model", "completions", prompt="a", model="other"),
        call("stream", "completions", prompt="a", stream=True),
    ]
    flags = "--served_model_name tiny"
    assert run(rows, f"{flags} --batch_size 4", "whole.jsonl") == 3
    with interrupted_job(after=1):
        assert run(rows, f"{flags} --batch_size 2") == 130
    assert run(rows, flags) == run(rows, flags) == 3
    assert "4 of 8 prompts have an error" in capsys.readouterr().err
    results = lines()
    assert [each["custom_id"] for each in results] == [row["custom_id"] for row in rows]
    assert [each["response"]["status_code"] for each in results] == [200, 200, 400, 200, 200, 404, 404, 400]
    assert [each["error"] is None for each in results] == [each["response"]["status_code"] == 200 for each in results]
    assert "temperature" in results[2]["error"]["message"]
    chat, drawn, _, response, scored, *_ = (each["response"]["body"] for each in results)
    made = plain_greedy(model, TOKENIZER.encode("<user>Hi</s><assistant>"), 9)
    text = TOKENIZER.decode(made, skip_special_tokens=True)
    assert ChatCompletion(**chat).choices[0].message.content == Response(**response).output_text == text
    assert len(Completion(**drawn).choices) == 4
    assert scored["choices"][0]["text"] == "abc"
    whole = lines("whole.jsonl")[1]["response"]["body"]
    assert (drawn["choices"], drawn["usage"]) == (whole["choices"], whole["usage"])

    assert run([call("chat", "chat/completions", messages=CHAT), *rows[1:]], flags) == 2
    assert "belongs to other input" in capsys.readouterr().err


def test_a_plain_chat_gets_a_message_if_the_model_frames_its_answers():
    answer = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Noon."
    Path("channels.jinja").write_text("{# <|channel|>final #}{{ messages[0].content }}")
    with mock.patch.object(Chat, "params", lambda _, params: params.updated(choices=[answer])):
        assert run([{"messages": CHAT}], "--chat_template channels.jinja --max_new_tokens 200") == 0
    [result] = lines()
    assert (result["text"], result["message"]["content"]) == (answer, "Noon.")


def test_a_job_resumes_only_with_the_max_length_that_cut_its_chats(capsys):
    rows = [{"messages": CHAT}]
    assert run(rows, "--max_length 16") == run(rows, "--max_length 16") == 0
    assert run(rows * 2, "--max_length 32") == 2
    assert "begun with max_length 16, and this run has 32" in capsys.readouterr().err
