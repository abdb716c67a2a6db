"""`optimum-gen chat`: on a real terminal, with typed lines in this process, and with a piped message."""

import json
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli.typing_in import chat, piped
from standin.child import Launch
from transformers import OlmoConfig, OlmoForCausalLM

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.cli.terminal import harmless
from optimum_gen.engine.core import EngineCore
from optimum_gen.loading import build as loading
from support.checker import plain_greedy
from support.checkpoints import byte_tokenizer, save_tiny
from support.scripted import scripted_model
from support.terminal import Terminal

TOKENIZER = byte_tokenizer()
EAGER = ["-d", "cpu", "--no-use_hpu_graphs"]
CASES = Path(__file__).with_name("chat_cases.py")
LAUNCHES = [Launch("lazy", CASES, PT_HPU_LAZY_MODE=1), Launch("eager", CASES, PT_HPU_LAZY_MODE=0)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return str(folder), save_tiny(folder)


def saying(folder, answer, template="{{ messages[-1].content }}"):
    """A checkpoint that gives this answer to a message of one letter."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    script = tokenizer.encode(f"{answer}</s>", add_special_tokens=False)
    scripted_model({1: script}, len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def user(text):
    return {"role": "user", "content": text}


def saved(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))["messages"]


def test_a_chat_on_a_terminal(tmp_path):
    save_tiny(tmp_path / "model", max_position_embeddings=1 << 15)
    escape, letter = (TOKENIZER.encode(each, add_special_tokens=False)[0] for each in "\x1ba")
    endless_escapes = [
        "--ignore_eos",
        "--max_new_tokens",
        "20000",
        "--logit_bias",
        json.dumps({escape: 100, letter: 100}),
    ]
    with Terminal("chat", "model", *EAGER, "--do_sample", *endless_escapes, cwd=tmp_path) as terminal:

        def stop_answer():
            answer = terminal.expect(r"(\\x1b.*){3}")
            terminal.type("\x03")
            answer += terminal.expect(r"\[stopped\].*>>> ")
            assert "\x1ba" not in answer

        terminal.expect(">>> ")
        terminal.type("a slip")
        terminal.expect("a slip")
        time.sleep(0.2)  # Python sees a signal only once readline waits for the next key
        terminal.type("\x03")
        terminal.expect("Ctrl-D or /exit ends the chat.*>>> ")
        terminal.type("ellx\x7fo\x01h\r")  # backspace, and Ctrl-A for the start of the line
        stop_answer()
        terminal.type("\x1b[A again\r")  # the up arrow
        stop_answer()
        terminal.type("\x1b[200~two\rlines\x1b[201~\r")  # a paste
        stop_answer()
        terminal.type("/save chat.jsonl\r")
        terminal.expect("is saved.*>>> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    messages = saved(tmp_path / "chat.jsonl")
    assert messages[::2] == [user("hello"), user("hello again"), user("two\nlines")]
    assert all(set(answer["content"]) <= set("\x1ba") for answer in messages[1::2])
    assert b"Starting..." in terminal.screen and b"Loading the model..." in terminal.screen
    assert b"Traceback" not in terminal.screen


def test_each_turn_is_the_answer_to_the_whole_chat_and_reuses_its_prefix(tiny, tmp_path):
    lines = ["a first message, long enough for a page", "another\\", "line", f"/save {tmp_path}/chat.jsonl"]
    flags = ["--system_prompt", "Be brief.", "--max_new_tokens", "6", "--page_size", "8"]
    _, err = chat(lines, tiny[0], *EAGER, *flags)
    messages = saved(tmp_path / "chat.jsonl")
    assert messages[:2] == [{"role": "system", "content": "Be brief."}, user(lines[0])]
    assert messages[3] == user("another\nline")
    for end in (2, 4):
        prompt = TOKENIZER.apply_chat_template(messages[:end], add_generation_prompt=True, tokenize=False)
        expected = plain_greedy(tiny[1], TOKENIZER.encode(prompt, add_special_tokens=False), 6)
        assert messages[end]["content"] == TOKENIZER.decode(expected, skip_special_tokens=True)
    assert int(re.findall(r"(\d+) cached", err)[-1]) >= len(lines[0])


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "olmo"], ids=["recurrent layers", "no family"])
def test_other_kinds_of_model_hold_a_chat(tmp_path, model_type):
    if model_type == "olmo":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        OlmoForCausalLM(OlmoConfig(vocab_size=len(TOKENIZER), eos_token_id=2, **sizes)).save_pretrained(tmp_path)
        TOKENIZER.save_pretrained(tmp_path)
    else:
        save_tiny(tmp_path, model_type)
    _, err = chat(["one", "two"], str(tmp_path), "-d", "cpu", "--max_new_tokens", "3", "--ignore_eos")
    assert err.count("[3 tokens, ") == 2


def test_slash_commands(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["/undo", "/nope", "/help", "", "one", "/save 1", "/retry", "/save 2", "/etc/hosts is what?", "/save 3"]
    lines += ["/undo", "/system Be kind.", " /clear", "/save 4", "/save 4", "/clear", "/save 5", "/exit", "/save 6"]
    _, err = chat(lines, tiny[0], *EAGER, "--max_new_tokens", "8", "--do_sample")
    assert re.findall(r"error: (.*?)[.,]", err) == [
        "The chat is empty",
        "/nope is no command",
        "Cannot write 4: File exists",
    ]
    assert saved("1")[0] == saved("2")[0] == user("one")
    assert saved("1")[1] != saved("2")[1]
    assert saved("3")[:3] == [*saved("2"), user("/etc/hosts is what?")]
    system = {"role": "system", "content": "Be kind."}
    assert saved("4")[:4] == [system, *saved("2"), user(" /clear")]
    assert saved("5") == [system]
    assert not Path("6").exists()


def test_a_full_context_leaves_out_the_oldest_messages_and_says_so(tiny, tmp_path, monkeypatch):
    prompts, submit = [], EngineCore.submit

    def record(self, request_id, request):
        prompts.append(TOKENIZER.decode(request.prompt.token_ids))
        submit(self, request_id, request)

    monkeypatch.setattr(EngineCore, "submit", record)
    questions = [f"question {number:02}" for number in range(12)]
    lines = [*questions[:6], "x" * 200, *questions[6:], f"/save {tmp_path}/chat.jsonl"]
    _, err = chat(lines, tiny[0], *EAGER, "--max_length", "128", "--max_new_tokens", "4", "--system_prompt", "Rules.")
    assert re.search(r"error: This message makes a prompt of 2\d\d tokens, and the context holds 128", err)
    assert 1 < err.count("The context is full") < 5  # room is made for several turns at once
    assert all("Rules." in prompt for prompt in prompts)
    for number, prompt in enumerate(prompts):
        kept = re.findall(r"question \d+", prompt)
        assert len(kept) >= min(number + 1, 2)
        assert kept == questions[number + 1 - len(kept) : number + 1]
    assert saved(tmp_path / "chat.jsonl")[1::2] == list(map(user, questions))


def test_an_answer_that_fills_the_context_is_cut_and_the_chat_goes_on(tiny):
    _, err = chat(["one", "two"], tiny[0], *EAGER, "--max_length", "32", "--ignore_eos")
    assert len(re.findall("context 32 of 32.*; cut, since the context is full", err)) == 2


def test_ctrl_c_in_mid_step_costs_neither_the_chat_nor_its_cache(tiny, monkeypatch):
    steps, step = iter(range(1000)), EngineCore._step

    def interrupted(self):
        if next(steps) == 5:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return step(self)

    monkeypatch.setattr(EngineCore, "_step", interrupted)
    _, err = chat(["a message of some length", "more"], tiny[0], *EAGER, "--max_new_tokens", "20", "--page_size", "8")
    assert re.search(r"\[stopped\]\n\[20 tokens, .* cached", err)


@pytest.mark.parametrize(
    ("flags", "shown"), [([], "[thinking]\nhm\n[end of thinking]\n\n["), (["--hide_reasoning"], "[thinking]\n[")]
)
def test_a_piped_message_gets_one_answer_with_its_reasoning_apart(tmp_path, flags, shown):
    model = saying(tmp_path, "<think>hm</think>Four.", "{# <think></think> #}{{ messages[-1].content }}")
    status, out, err = piped(b"x\n", "chat", model, *EAGER, *flags)
    assert (status, out) == (0, "Four.\n")
    assert err.startswith(shown)


def test_a_piped_answer_is_the_python_apis(tiny):
    expected = Generator(tiny[1], TOKENIZER, device="cpu", use_hpu_graphs=False).chat(
        [user("two\nlines")], SamplingParams(max_new_tokens=9)
    )
    assert piped(b"two\nlines\n", "chat", tiny[0], *EAGER, "--max_new_tokens", "9")[1] == f"{expected.content}\n"


def test_no_control_character_survives():
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(chr(generator.randrange(0x100)) for _ in range(20))
        cut = generator.randrange(20)
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", harmless(text))
        assert harmless(text[:cut]) + harmless(text[cut:]) == harmless(text)
    assert harmless("é\t漢\r\n\x1b]52;c;eA==\x07") == "é\t漢\n\\x1b]52;c;eA==\\x07"


@pytest.mark.parametrize(
    ("message", "flags", "error"),
    [
        (b"", [], "holds no prompt. Run it in a terminal"),
        (b"x" * 300, [], "the context holds 256"),
        (b"x", ["--num_beams", "2"], "Beam search cannot stream"),
        (b"x", ["--do_sample", "--num_return_sequences", "2"], "one sequence"),
        (b"x", ["--batch_size", "2"], "Drop --batch_size"),
        (b"x", ["--adapter", "sql"], "no adapter 'sql'"),
    ],
)
def test_bad_input_is_refused_before_weights_load(tiny, monkeypatch, message, flags, error):
    monkeypatch.delattr(loading, "load_decoder")
    status, out, err = piped(message, "chat", tiny[0], *EAGER, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert error in err


def test_a_model_without_a_template_is_shown_the_ways_on(tmp_path):
    model = saying(tmp_path, "Hi.", template=None)
    status, _, err = piped(b"x", "chat", model, *EAGER)
    assert status == 2
    assert re.search("no chat template.*--chat_template FILE.*optimum-gen generate", err)
    assert piped(b"x", "chat", model, *EAGER, "--chat_template", "{{ messages[0].content }}")[:2] == (0, "Hi.\n")


def test_several_ranks_refuse_a_terminal_by_name(tiny, monkeypatch, capsys):
    monkeypatch.setattr("optimum_gen.cli.standard_input.is_terminal", lambda: True)
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert main(["chat", tiny[0]]) == 2
    assert "An interactive chat runs on one rank" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_two_ranks_answer_a_piped_message_once(tiny, command):
    arguments = [command, tiny[0], *EAGER, "--max_new_tokens", "9", "--parallel_strategy", "tp"]
    spawn = [sys.executable, "-m", "optimum_gen", "spawn", "--world_size", "2", *arguments]
    result = subprocess.run(spawn, input=b"hello\n", capture_output=True, timeout=240, check=True)
    assert result.stdout.decode() == piped(b"hello\n", *arguments)[1]
    assert result.stderr.count(b"[9 tokens, ") == 1


@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_on_the_stand_in(launch, case):
    launch.check(case)
