"""A job that embeds on replicas."""

import json
import subprocess
import sys

from server.running import PATIENCE
from standin.child import WITHOUT_STAND_IN, stand_in_environment

from support.pooling import assert_close, plain_embeddings, save_model, texts_of


def test_replicas_embed_a_file_in_its_order(tmp_path):
    model, texts = save_model(tmp_path, "bert"), texts_of([1 + number % 60 for number in range(300)])
    source, output = tmp_path / "texts.txt", tmp_path / "vectors.jsonl"
    source.write_text("\n".join(texts))
    flags = ["--prompt_file", source, "--output_file", output, "--device", "cpu", "--replicas", "2"]
    command = [sys.executable, "-m", "optimum_gen", "generate", tmp_path, *flags]
    subprocess.run(command, env=stand_in_environment(**WITHOUT_STAND_IN), check=True, timeout=PATIENCE)
    embeddings = [json.loads(line)["embedding"] for line in output.read_text().splitlines()]
    assert_close(embeddings, plain_embeddings(model, texts))
