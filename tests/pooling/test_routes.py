"""The routes that embed, rerank and score."""

import pytest
from server.in_process import serving
from server.running import MODEL

from optimum_gen import Generator
from optimum_gen.server.routes import GENERATING_ROUTES
from support.pooling import add_modules, assert_close, plain_embeddings, plain_scores, save_model, texts_of

QUERY, *TEXTS = texts_of([4, 7, 57, 1, 21])
[LONG] = texts_of([70])
EMBEDDINGS = "/v1/embeddings"


def served(folder, labels):
    model = save_model(folder, "bert", labels)
    if not labels:
        add_modules(folder, {"pooling_mode_mean_tokens": True})
    with serving(Generator.from_pretrained(folder, device="cpu")) as client:
        yield client, model


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    yield from served(tmp_path_factory.mktemp("embedder"), None)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from served(tmp_path_factory.mktemp("reranker"), 1)


@pytest.mark.parametrize("keys", [{}, {"encoding_format": "float"}, {"dimensions": 8}])  # by default it asks for base64
def test_openais_client_gets_the_embeddings(embedder, keys):
    client, model = embedder
    answer = client.client().embeddings.create(model=MODEL, input=TEXTS, **keys)
    expected = plain_embeddings(model, TEXTS)[:, : keys.get("dimensions")]
    assert_close([each.embedding for each in answer.data], expected / expected.norm(dim=1, keepdim=True))
    assert [each.index for each in answer.data] == [0, 1, 2, 3] and answer.usage.prompt_tokens == 94


def test_token_ids_and_truncation(embedder):
    client, _ = embedder
    expected = client.answer(EMBEDDINGS, {"input": "w0 w1"})["data"]
    assert client.answer(EMBEDDINGS, {"input": [0, 4, 5, 2]})["data"] == expected
    assert client.answer(EMBEDDINGS, {"input": "w0 w1 w2", "truncate_prompt_tokens": 4})["data"] == expected
    assert client.answer(EMBEDDINGS, {"input": LONG, "truncate_prompt_tokens": -1})["usage"]["total_tokens"] == 64


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"input": LONG}, "input", "context_length_exceeded"),
        ({"input": "w1 " * 100_000}, "input", "context_length_exceeded"),
        ({"input": []}, "input", None),
        ({"input": ["w1"] * 2049}, "input", None),
        ({"input": [[True]]}, "input", None),
        ({"input": [[7, 8]]}, "input", None),
        ({"input": "w1", "truncate_prompt_tokens": 0}, "input", None),
        ({"input": "w1", "dimensions": 49}, "dimensions", None),
        ({"input": "w1", "encoding_format": "int8"}, "encoding_format", None),
        ({"input": "w1", "normalize": False}, "normalize", "unsupported_parameter"),
    ],
)
def test_a_bad_request_names_its_key(embedder, body, param, code):
    status, answer = embedder[0].ask(EMBEDDINGS, body)
    assert (status, answer["error"]["param"], answer["error"]["code"]) == (400, param, code)


def test_rerank_gives_the_best_first(reranker):
    client, model = reranker
    results = client.answer("/v1/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 3})["results"]
    scores, order = plain_scores(model, QUERY, TEXTS).topk(3)
    assert_close([each["relevance_score"] for each in results], scores)
    assert [(each["index"], each["document"]["text"]) for each in results] == [(at, TEXTS[at]) for at in order.tolist()]


def test_coheres_limit_asks_for_truncation(reranker):
    client, body = reranker[0], {"query": QUERY, "documents": [LONG]}
    assert client.ask("/v2/rerank", body)[1]["error"]["code"] == "context_length_exceeded"
    assert client.answer("/v2/rerank", body | {"max_tokens_per_doc": 4096})["usage"]["total_tokens"] == 64
    assert client.ask("/v2/rerank", body | {"max_tokens_per_doc": 9})[1]["error"]["param"] == "max_tokens_per_doc"


def test_a_huge_query_is_not_tokenized_with_every_document(reranker):
    status, answer = reranker[0].ask("/v1/rerank", {"query": " " * 100_000, "documents": ["w1"] * 100})
    assert (status, answer["error"]["param"]) == (400, "query")


def test_score_keeps_the_order(reranker):
    client, model = reranker
    for body in ({"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * 4, "documents": TEXTS}):
        scores = [each["score"] for each in client.answer("/score", body)["data"]]
        assert_close(scores, plain_scores(model, QUERY, TEXTS))
    assert client.ask("/score", {"text_1": TEXTS[:2], "text_2": TEXTS})[0] == 400


def test_another_job_is_refused_with_what_the_model_can_do(embedder, reranker):
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "w1"}], "max_tokens": 2}
    bodies = {
        "/generate": {"sentences": ["w1"], "tokens_to_generate": 2},
        "/v1/completions": {"prompt": "w1"},
        "/v1/responses": {"input": "w1"},
        "/v1/rerank": {"query": "w1", "documents": ["w2"]},
    }
    for path in ["/v1/rerank", *(route.path for route in GENERATING_ROUTES)]:
        status, answer = embedder[0].ask(path, bodies.get(path, chat))
        assert status == 400 and "loaded to embed" in str(answer), (path, answer)
    status, answer = reranker[0].ask(EMBEDDINGS, {"input": "w1"})
    assert status == 400 and "loaded to rerank or classify" in str(answer)
