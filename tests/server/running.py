"""A real server process on a free loopback port, and clients that point at it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300
MODEL = "tiny"
COMMAND = ("-m", "optimum_gen", "serve")
CONTROLLED = (str(Path(__file__).with_name("controlled.py")),)
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Client:
    def __init__(self, port, key=None):
        self.port, self.key = port, key

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, key=None):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or self.key or "none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, method=None, headers=None, receive_buffer=None):
        """An open connection whose response is still to be read. A dict is sent as JSON, anything else as it is."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.connect(("127.0.0.1", self.port))
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method = method or ("GET" if body is None else "PUT" if path == GENERATE else "POST")
        connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body, headers)
        return connection

    def ask(self, path, body=None, **keywords):
        """The status, and the JSON that came with it."""
        return read_json(self.send(path, body, **keywords))

    def answer(self, path, body):
        status, answer = self.ask(path, body)
        assert status == 200, answer
        return answer

    def metrics(self):
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples if not sample.labels)
        return {sample.name.removeprefix("optimum_gen_"): sample.value for sample in samples}

    def await_metrics(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items(), f"metrics {wanted}")

    def await_idle(self):
        self.await_metrics(open_requests=0, open_choices=0, queue_length=0, batch_occupancy=0)


class Server(Client):
    """`folder` holds the checkpoint, and gets the log. Leaving the block kills whatever is left of the process."""

    def __init__(self, folder, *flags, program=COMMAND, key=None, environment=None):
        self.folder, self.key, self._log = folder, key, folder / "server.log"
        variables = {**(environment or os.environ), "CONTROL_FOLDER": str(folder)}
        variables.pop("OPTIMUM_GEN_API_KEY", None)
        variables.update({"OPTIMUM_GEN_API_KEY": key} if key else {})
        command = [sys.executable, *program, folder, "--port", 0, "--served_model_name", MODEL, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)

    def __enter__(self):
        try:
            self.port = int(self.await_log(r"Listening on http://127\.0\.0\.1:(\d+)")[1])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, pattern)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def ready(self):
        self.await_log("Ready")
        return self


def _no_constants(name):
    raise AssertionError(f"{name} is not JSON")


def read_json(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read(), parse_constant=_no_constants)


def read_events(connection):
    """A stream's payloads. The closing mark comes as the string "[DONE]"."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert response.status == 200 and response.getheader("content-type").startswith("text/event-stream")
        events = response.read().split(b"\n\n")[:-1]
    payloads = [event.removeprefix(b"data: ") for event in events if not event.startswith(b":")]
    return ["[DONE]" if payload == b"[DONE]" else json.loads(payload) for payload in payloads]


def streamed_text(events):
    assert events[-1] == "[DONE]"
    return "".join(choice["text"] for event in events[:-1] for choice in event["choices"])
