"""A chat on the Gaudi stand-in."""

import re
import tempfile

from cli.typing_in import chat

from support.checkpoints import save_tiny

LINES = ["hi", "a much longer second message", "third", "/retry", "and a fourth, which overflows the context"]


def case_a_chat_builds_no_graph_after_warm_up_and_answers_as_the_cpu_does():
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(folder, num_hidden_layers=1)
        flags = ["--max_length", "128", "--max_new_tokens", "8", "--page_size", "32", "--do_sample", "--verbose"]
        out, err = chat(LINES, folder, "-d", "hpu", *flags)
        assert set(re.findall(r"(?:Captured|Compiled) .* in [\d.]+ s: (.*)", err)) == {"warm-up"}
        assert "cached" in err
        assert "The context is full" in err
        assert out == chat(LINES, folder, "-d", "cpu", "--no-use_hpu_graphs", *flags)[0]
