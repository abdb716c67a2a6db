"""The ways that an image comes in: Python, the server's routes, and jobs."""

import base64
import contextlib
import http.server
import json
import pickle
import struct
import threading
import zlib

import pytest

from optimum_gen import InputError, SamplingParams
from optimum_gen.cli.main import main
from optimum_gen.files.images import decode
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from support.images import (
    IMAGE,
    chat_of,
    checkpoint,
    data_url,
    file_of,
    generator_of,
    needs_transformers_5,
    picture,
)

if not IS_TRANSFORMERS_4:  # that environment has neither the server's packages nor Pillow
    from PIL import Image
    from server.in_process import serving

pytestmark = needs_transformers_5
FAMILY, CHAT = "qwen2_5_vl", "/v1/chat/completions"
FEW = SamplingParams(max_new_tokens=6)


@pytest.fixture(scope="module")
def generator():
    return generator_of(FAMILY, device="cpu", max_images=3, max_image_bytes=20_000, max_image_pixels=10_000)


@pytest.fixture(scope="module")
def answer(generator):
    """For picture 1 and a question."""
    reply = generator.chat(chat_of(picture(1), "What?"), FEW)
    assert reply.content != generator.chat(chat_of(picture(2), "What?"), FEW).content
    return reply.content


def asking(url):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 6, "temperature": 0}


def png_header(width, height):
    """A file that claims this size, and holds no pixels."""
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT"


def test_every_form_of_an_image_gives_one_answer(generator, answer, tmp_path):
    path, file = tmp_path / "a b.png", file_of(picture(1))
    path.write_bytes(file)
    parts = [{"type": "image", "image": each} for each in (path, file)]
    parts += [{"type": "image", "path": str(path)}, {"type": "image", "url": path.as_uri()}]
    parts += [{"type": "image_url", "image_url": data_url(file).rstrip("=")}]
    for part in parts:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        assert generator.chat(messages, FEW).content == answer
    assert "".join(delta.content for delta in generator.stream_chat(messages, FEW)) == answer
    assert generator.generate([generator.processor.encode_chat(messages)], FEW)[0].text == answer


def test_a_request_carries_its_images_through_a_pickle(generator, answer):
    _, request = generator.processor.single_chat(chat_of(picture(1), "What?"), FEW, False, {})
    assert generator_of(FAMILY, device="cpu").complete([pickle.loads(pickle.dumps(request))])[0].text == answer


def test_text_that_spells_an_image_token_stays_text(generator):
    plain, spelled = (
        generator.processor.encode_chat(chat_of(picture(1), text)) for text in ("", "<start><image><end>")
    )
    assert (spelled.count(IMAGE), len(spelled)) == (plain.count(IMAGE), len(plain) + len("<start><image><end>"))


def test_photos_are_turned_and_any_mode_becomes_rgb():
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    assert decode(file_of(picture(1), exif=exif), 10_000).tobytes() == picture(1).rotate(-90, expand=True).tobytes()
    for mode, value, form, expected in (
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (9, 255), "PNG", (9, 9, 9)),
        ("L", 7, "BMP", (7, 7, 7)),
        ("I;16", 257 * 100, "PNG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (5, 5, 5, 0), "GIF", (255, 255, 255)),
    ):
        assert decode(file_of(Image.new(mode, (8, 8), value), form), 64).getpixel((3, 3)) == expected, mode


def test_bad_images_are_refused_by_their_place(generator, tmp_path):
    for source, reason in (
        (b"words", "no image in any of these formats"),
        (file_of(picture(1), "TIFF"), "no image in any of these formats"),
        (file_of(picture(1))[:900], "damaged"),
        (png_header(101, 100), "101 x 100 pixels"),
        (png_header(90_000, 90_000), "max_image_pixels"),
        (picture(1, 101, 100), "max_image_pixels"),
        (bytes(20_001), "max_image_bytes"),
        (picture(1, 900, 1), "cannot take its 900 x 1 pixels"),
        (tmp_path, "not a file"),
        (5, "must be a URL"),
    ):
        with pytest.raises(InputError, match=rf"messages\[0\]\.content\[1\] is refused: .*{reason}"):
            generator.chat(chat_of("See", source), FEW)
    with pytest.raises(InputError, match="max_images"):
        generator.chat(chat_of(*[b"never read"] * 4), FEW)
    with pytest.raises(InputError, match="only a user's message"):
        generator.chat([chat_of(picture(1))[0] | {"role": "system"}], FEW)
    with pytest.raises(InputError, match="Scoring"):
        generator.score([(generator.processor.encode_chat(chat_of(picture(1))), "a")])


def test_a_template_that_drops_images_is_refused():
    template = "{% for each in messages %}{% for part in each.content %}{{ part.text }}{% endfor %}{% endfor %}"
    with pytest.raises(InputError, match="the chat template shows 0"):
        generator_of(FAMILY, device="cpu", chat_template=template).chat(chat_of("See", picture(1)), FEW)


@contextlib.contextmanager
def image_host(redirects):
    """A loopback server with picture 1 at every path but those of `redirects`. Yields its host, and what was asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path in redirects else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(30_000) if self.path == "/large" else file_of(picture(1)))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()


def text_of(server, url):
    return server.answer(CHAT, asking(url))["choices"][0]["message"]["content"]


def refusal_of(server, body, path=CHAT):
    status, answer = server.ask(path, body)
    assert status == 400
    return answer["error"]["message"]


def test_the_routes_take_images(generator, answer):
    file = file_of(picture(1))
    image, text = {"type": "input_image", "image_url": data_url(file)}, {"type": "input_text", "text": "What?"}
    block = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}
    turn = {"role": "user", "content": [block, {"type": "text", "text": "What?"}]}
    with serving(generator) as server:
        assert text_of(server, data_url(file)) == answer
        body = {"input": [{"role": "user", "content": [image, text]}], "max_output_tokens": 6, "temperature": 0}
        response = server.answer("/v1/responses", body)
        assert response["output"][0]["content"][0]["text"] == answer
        body = {"messages": [turn], "max_tokens": 6, "temperature": 0}
        assert server.answer("/v1/messages", body)["content"][0]["text"] == answer
        tokens = server.answer("/tokenize", asking(data_url(file)))["tokens"]
        assert len(tokens) == response["usage"]["input_tokens"]

        result = {"role": "tool", "tool_call_id": "a", "content": asking(data_url(file))["messages"][0]["content"]}
        assert server.answer("/tokenize", {"messages": [result]})["tokens"].count(IMAGE) == tokens.count(IMAGE)

        broken = {"role": "user", "content": [text, image | {"image_url": data_url(file[:900])}]}
        assert "input[0].content[1] is refused" in refusal_of(server, {"input": [broken]}, "/v1/responses")
        assert "not valid base64" in refusal_of(server, asking("data:image/png;base64,é"))
        for key in ("prompt_logprobs", "truncate_prompt_tokens"):
            assert key in refusal_of(server, asking(data_url(file)) | {key: 5})


def test_the_server_reads_only_allowed_folders_and_hosts(generator, answer, tmp_path):
    inside, outside = tmp_path / "open/a.png", tmp_path / "open-not/a.png"
    for path in (inside, outside):
        path.parent.mkdir()
        path.write_bytes(file_of(picture(1)))
    (tmp_path / "open/link.png").symlink_to(outside)
    with image_host({}) as (other, asked_of_other):
        redirects = {"/same": "/a.png", "/away": f"http://{other}/a.png", "/file": inside.as_uri()}
        with image_host(redirects) as (host, asked):
            with serving(generator) as server:
                for url in (str(inside), inside.as_uri(), f"http://{host}/a.png"):
                    assert "Send a data URL" in refusal_of(server, asking(url))
            assert not asked
            with serving(generator, allowed_image_folders=[str(inside.parent)], allowed_image_hosts=[host]) as server:
                for url in (inside.as_uri(), f"http://{host}/a.png", f"http://{host}/same"):
                    assert text_of(server, url) == answer
                for path in ("open-not/a.png", "open/link.png", "open/../open-not/a.png", "missing.png"):
                    assert "not in a folder" in refusal_of(server, asking(f"file://{tmp_path}/{path}"))
                for url in (f"http://{host}/away", f"http://{other}/a.png", f"http://{host}@{other}/a.png"):
                    assert "not on a host" in refusal_of(server, asking(url))
                assert "cannot be read" in refusal_of(server, asking(f"http://{host}/file"))
                assert "max_image_bytes" in refusal_of(server, asking(f"http://{host}/large"))
    assert not asked_of_other


def test_jobs_and_batch_files_take_images(answer, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(file_of(picture(1)))
    call = {"custom_id": "a", "method": "POST", "url": CHAT, "body": asking(data_url(path.read_bytes()))}
    results = []
    for name, record in (("job", {"messages": asking(str(path))["messages"], "max_tokens": 6}), ("batch", call)):
        prompts, output = tmp_path / f"{name}.jsonl", tmp_path / f"{name}-results.jsonl"
        prompts.write_text(json.dumps(record))
        flags = ["--device", "cpu", "--prompt_file", str(prompts), "--output_file", str(output)]
        assert main(["generate", checkpoint(FAMILY).folder, *flags]) == 0
        results.append(json.loads(output.read_text()))
    assert results[0]["text"] == results[1]["response"]["body"]["choices"][0]["message"]["content"] == answer


def test_a_job_does_not_resume_behind_a_changed_image(tmp_path, capsys):
    path, prompts, output = tmp_path / "a.png", tmp_path / "job.jsonl", tmp_path / "results.jsonl"
    path.write_bytes(file_of(picture(1)))
    prompts.write_text(json.dumps({"messages": asking(str(path))["messages"]}))
    command = ["generate", checkpoint(FAMILY).folder, "--device", "cpu", "--max_new_tokens", "2", "--resume"]
    command += ["--prompt_file", str(prompts), "--output_file", str(output)]
    assert main(command) == main(command) == 0
    results = output.read_text()
    path.write_bytes(file_of(picture(2)))
    assert main(command) == 2
    assert "other image files or settings in the record of prompt 1" in capsys.readouterr().err
    assert output.read_text() == results


def test_an_image_is_not_decoded_on_the_thread_of_small_requests(generator, monkeypatch):
    real_open, threads = Image.open, set()

    def watched(*arguments, **keywords):
        threads.add(threading.current_thread().name.partition("-")[0])
        return real_open(*arguments, **keywords)

    body = asking(data_url(file_of(picture(7))))
    monkeypatch.setattr(Image, "open", watched)
    with serving(generator) as server:
        server.answer(CHAT, body)
    assert threads == {"large"}
