"""How API keys are read, as people save them, and how they are kept out of sight."""

import hmac
from unittest import mock

import pytest
from server.running import COMPLETIONS, Client, Server

from optimum_gen.cli import serve
from optimum_gen.cli.console import public_arguments
from optimum_gen.cli.main import main
from optimum_gen.errors import InputError
from optimum_gen.parallel.launch.commands import announcement
from optimum_gen.server.api_keys import Keyring
from optimum_gen.server.settings import KEY_VARIABLE, KEYS_VARIABLE, METRICS_KEY_VARIABLE
from support.checkpoints import save_tiny

A, B = "sk-secret-0123456789", "c2VjcmV0+3NlY3JldC/zZWNyZQ=="


def parsed(*flags):
    return serve.build_parser().parse_args(["org/model", *map(str, flags)])


def keys_of(*flags):
    return serve.read_settings(parsed(*flags)).keys


@pytest.fixture
def keys_in(tmp_path):
    def read(content):
        (tmp_path / "keys").write_bytes(content if isinstance(content, bytes) else content.encode())
        return keys_of("--api_key_file", tmp_path / "keys")

    return read


@pytest.mark.parametrize(
    "content",
    [
        f"Zoë K: {A}\n{B}\n",
        f"\ufeffZoë K:{A}\r\n\r\n{B}",
        f"Zoë K={A}\r{B}\r",
        f"# Ours\n  Zoë K = '{A}'  # until May\n\t\n\"{B}\"\t\n#old: {A}x\n",
        f"{A}\n{B}\nZoë K\t:\t{A}\n{B}\n{A}\u00a0\n",
    ],
)
def test_a_file_is_read_as_people_save_it(keys_in, content):
    assert keys_in(content) == {"Zoë K": A, "key-2": B}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no API key in the key file"),
        ("\ufeff\r\n# none yet\r\n", "no API key in the key file"),
        (f"{A}\n".encode("utf-16"), "Save it as UTF-8"),
        (f"keys\n{A}", "Line 1 .* under 16"),
        (f"{A}\n{'-' * 20}", "Line 2 .* neither"),
        (f"\n\n{A} alice", "Line 3 .* neither"),
        (f"alice,{A}", "Line 1 .* neither"),
        (f"{A}: alice", "Line 1 .* under 16"),
        ("alice:", "Line 1 .* neither"),
        ("the-research-team-x=", "Line 1 .* without a key"),
        (f"alice: {A}\nbob: {A}", "Line 2 .* same key as line 1"),
        (f"alice: {A}\nalice: {B}", "Line 2 .* same name as line 1"),
        (f"{A}: {B}\n{A}", "Line 1 .* a key as its name"),
        (f"a\x1b[2J: {A}", "Line 1 .* neither"),
        pytest.param(f"{A}\n" * 60_000, "more than 1,048,576 characters", id="huge"),
        pytest.param("".join(f"{A}{number}\n" for number in range(5000)), "limit is 4,096", id="many"),
    ],
)
def test_a_bad_file_is_refused_without_repeating_it(keys_in, content, words):
    with pytest.raises(InputError, match=words) as refusal:
        keys_in(content)
    assert A not in str(refusal.value) and B not in str(refusal.value)


@pytest.mark.parametrize(
    "flags",
    [["--api_key_file", "/dev/null"], ["--api_key_file", ""], ["--api_key_file", "."], ["--api_keys", " ,"]],
)
def test_without_a_key_to_read_the_server_does_not_start(flags, capsys):
    assert main(["serve", "no-such-folder", "--allow_unauthenticated", *flags]) == 2
    assert "key" in capsys.readouterr().err


def test_variables_add_up_and_any_flag_replaces_them(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a, b: c")
    monkeypatch.setenv(KEYS_VARIABLE, f"alice={A}, {B},\n")
    assert keys_of() == {"key-1": "a, b: c", "alice": A, "key-3": B}
    assert keys_of("--api_keys", f"bob={B}") == {"bob": B}
    assert keys_of("--api_key", "k") == {"key-1": "k"}
    for key in ("", A):
        monkeypatch.setenv(METRICS_KEY_VARIABLE, key)
        with pytest.raises(InputError, match="The metrics key"):
            keys_of()


def test_no_key_is_shown():
    flags = ["--api_keys", A, f"--metrics-key={B}"]
    shown = [serve.read_settings(parsed(*flags)), public_arguments(parsed(*flags)), announcement(["serve", *flags])]
    assert A not in repr(shown) and B not in repr(shown)


@pytest.mark.parametrize(("sent", "name"), [(A, "first"), (B, "second"), (A[:-1], None), ("", None)])
def test_every_key_is_compared_at_one_length_whatever_was_sent(sent, name):
    with mock.patch.object(hmac, "compare_digest", wraps=hmac.compare_digest) as compare:
        assert Keyring({"first": A, "second": B}).name_of(sent.encode()) == name
    assert [[*map(len, call.args)] for call in compare.call_args_list] == [[32, 32]] * 2


def test_the_command_serves_a_key_file_and_logs_names_but_no_key(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "keys.txt").write_text(f"research: {A}\n{B}\n")
    flags = ("--device", "cpu", "--no-use_hpu_graphs", "--api_key_file", tmp_path / "keys.txt")
    with Server(tmp_path, *flags) as server:
        clients = [Client(server.ready().port, key) for key in (A, B, "research")]
        assert [client.ask(COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] for client in clients] == [200, 200, 401]
        server.await_log(r"(?s)research.*key-2")
        assert A not in server.log and B not in server.log
