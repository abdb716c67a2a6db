"""A LangChain application indexes, retrieves, reranks and answers, against three servers with real weights."""

import contextlib
from pathlib import Path

import huggingface_hub
import pytest
from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from server.running import MODEL, Server

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
KEY = "secret"
QUESTION = "Who is the keeper of the Skerry lighthouse?"
NOTES = [
    "The Skerry lighthouse was built of granite, and is painted red and white.",
    "Sourdough bread needs a starter, flour, water and salt.",
    "The keeper of the Skerry lighthouse is Martha Quill.",
    "The harbour master of Port Ellen is Tom Reed.",
    "A lighthouse keeper trims the wick and cleans the lens.",
    "Jupiter is the largest planet of the solar system.",
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One for each of `MODELS`, with an API key and otherwise with their defaults."""
    with contextlib.ExitStack() as stack:
        started = []
        for name in MODELS:
            folder = tmp_path_factory.mktemp("model")
            downloaded = huggingface_hub.snapshot_download(
                name, allow_patterns=["*.json", "model.safetensors", "*.txt"]
            )
            for file in Path(downloaded).iterdir():
                (folder / file.name).symlink_to(file)
            started.append(stack.enter_context(Server(folder, key=KEY)))
        yield [server.ready() for server in started]


def test_langchain_answers_from_its_notes(servers):
    embedder, reranker, writer = servers
    embeddings = OpenAIEmbeddings(
        model=MODEL, base_url=f"{embedder.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    retrieved = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 3}).invoke(QUESTION)
    assert {document.page_content for document in retrieved} == set(NOTES[::2])

    rerank = CohereRerank(model=MODEL, base_url=reranker.url, cohere_api_key=KEY, top_n=1)
    [best] = rerank.compress_documents(retrieved[::-1], QUESTION)
    assert best.page_content == NOTES[2]

    prompt = ChatPromptTemplate.from_template("{context}\n\nAnswer from the text above. {question}")
    model = ChatOpenAI(model=MODEL, base_url=f"{writer.url}/v1", api_key=KEY, temperature=0, max_tokens=30)
    answer = (prompt | model | StrOutputParser()).invoke({"context": best.page_content, "question": QUESTION})
    assert "Martha Quill" in answer
