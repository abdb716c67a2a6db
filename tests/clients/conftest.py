"""`make test-clients`: real client libraries, against a server with real weights."""

import os
from pathlib import Path

import huggingface_hub
import pytest
from clients.task import GRANITE
from server.running import Server

# The clients read these as they are imported. They must talk to nothing but the test's server.
os.environ |= {
    "NO_PROXY": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """The server, with an API key, and otherwise with its defaults."""
    folder = tmp_path_factory.mktemp("granite")
    downloaded = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    for file in Path(downloaded).iterdir():
        (folder / file.name).symlink_to(file)
    with Server(folder, "--served_model_name", GRANITE, key="secret") as server:
        yield server.ready()
