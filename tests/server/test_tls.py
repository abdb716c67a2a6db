"""HTTPS, with certificates that the test makes."""

import contextlib
import http.client
import json
import ssl
import subprocess
import threading

import pytest
from server.in_process import serving
from server.running import COMPLETIONS

from optimum_gen import InputError
from optimum_gen.server.settings import Settings
from optimum_gen.server.tls import server_context
from support.checker import tiny_model
from support.checkpoints import byte_tokenizer
from support.plain import Generator


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 1 -addext subjectAltName=IP:127.0.0.1"
    )
    for name, protection in (("server", "-nodes"), ("client", "-nodes"), ("locked", "-passout pass:word")):
        command = f"{request} {protection} -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return lambda **names: {flag: str(folder / name) if "." in str(name) else name for flag, name in names.items()}


@pytest.fixture(scope="module")
def generator():
    tokenizer = byte_tokenizer()
    return Generator(tiny_model("llama", vocab_size=len(tokenizer), num_hidden_layers=1), tokenizer, device="cpu")


def fetch(port, context, path, body=None):
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return connection.getresponse().read().decode()


def test_both_ports_speak_https_and_nothing_else(generator, files):
    settings = files(ssl_certfile="server.pem", ssl_keyfile="server.key")
    trusting = ssl.create_default_context(cafile=settings["ssl_certfile"])
    with serving(generator, metrics_port=0, **settings) as server:
        stream = fetch(server.port, trusting, COMPLETIONS, {"prompt": "a", "max_tokens": 2, "stream": True})
        assert stream.endswith("data: [DONE]\n\n")
        assert "vllm:prompt_tokens_total" in fetch(server.metrics_port, trusting, "/metrics")
        with pytest.raises((OSError, http.client.HTTPException)):
            server.ask("/health")


@pytest.mark.parametrize("is_streaming", [False, True])
def test_a_client_that_keeps_its_connection_does_not_delay_the_end(generator, files, is_streaming, caplog):
    settings = files(ssl_certfile="server.pem", ssl_keyfile="server.key")
    context = ssl.create_default_context(cafile=settings["ssl_certfile"])
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 5}
    answers = []
    with serving(generator, **settings) as server:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
        connection.request("POST", COMPLETIONS, json.dumps(body))
        response = connection.getresponse()
        reader = threading.Timer(0.3 if is_streaming else 0, lambda: answers.append(response.read()))
        reader.start()
        if not is_streaming:
            reader.join()
    reader.join()
    connection.close()
    assert answers[0].endswith(b"data: [DONE]\n\n")
    assert "graceful shutdown exceeded" not in caplog.text


def test_a_required_certificate_keeps_other_clients_out(generator, files):
    settings = files(ssl_certfile="server.pem", ssl_keyfile="server.key", ssl_ca_certs="client.pem", ssl_cert_reqs=2)
    context = ssl.create_default_context(cafile=settings["ssl_certfile"])
    with serving(generator, **settings) as server:
        with pytest.raises(OSError):
            fetch(server.port, context, "/health")
        context.load_cert_chain(**files(certfile="client.pem", keyfile="client.key"))
        assert "status" in fetch(server.port, context, "/health")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssl_certfile": None}, "plain HTTP"),
        ({"ssl_keyfile": "client.key"}, "its private key"),
        ({"ssl_keyfile": "none.key"}, "No such file"),
        ({"ssl_certfile": "locked.pem", "ssl_keyfile": "locked.key"}, "is encrypted"),
        ({"ssl_cert_reqs": 2}, "needs --ssl_ca_certs"),
        ({"ssl_ca_certs": "client.pem"}, "checks no client"),
        ({"ssl_ca_certs": "client.key", "ssl_cert_reqs": 2}, "file of certificates"),
        ({"ssl_ciphers": "nonsense"}, "list of ciphers"),
    ],
)
def test_a_setup_that_is_half_done_is_refused(files, changes, message):
    settings = files(**{"ssl_certfile": "server.pem", "ssl_keyfile": "server.key"} | changes)
    with pytest.raises(InputError, match=message):
        server_context(Settings(served_model_name="tiny", **settings))
