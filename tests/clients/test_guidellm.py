"""vLLM's load tester, with the requests that it sends by default, but only a few short ones."""

import json
import os
import subprocess
import sys

from server.running import PATIENCE

OUTPUT_TOKENS = 4


def test_every_request_succeeds(granite, tmp_path):
    command = [sys.executable, "-m", "guidellm", "run", "--disable-console-interactive"]
    command += ["--backend", f"kind=openai_http,target={granite.url},api_key={granite.key}"]
    command += ["--data", f"kind=synthetic_text,prompt_tokens=16,output_tokens={OUTPUT_TOKENS}"]
    command += ["--profile", "kind=sweep,sweep_size=2", "--constraint", "kind=max_requests,count=2"]
    # It loads the tokenizer by the served model's name, and the fixture has downloaded that.
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=PATIENCE)
    benchmarks = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert benchmarks
    for benchmark in benchmarks:
        requests = benchmark["requests"]
        assert not requests["errored"]
        assert {request["output_tokens"] for request in requests["successful"]} == {OUTPUT_TOKENS}
