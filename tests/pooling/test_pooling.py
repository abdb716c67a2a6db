"""Embeddings and scores against plain transformers, and what such models refuse."""

import json
import random

import pytest
import torch

from optimum_gen import GenerationError, Generator, InputError
from optimum_gen.engine.pooling.packing import Packing
from optimum_gen.errors import DroppedError
from optimum_gen.model import registry
from support.pooling import (
    ENCODERS,
    LONGEST,
    add_modules,
    assert_close,
    plain_embeddings,
    plain_scores,
    save_model,
    texts_of,
    word_tokenizer,
)

TEXTS = texts_of([5, 62, 0, 17, 1, 40, 18, 33, 61, 9, 50, 3])
QUERY, *DOCUMENTS = texts_of([4, 7, 57, 0, 21, 8])


def load(folder, **options):
    return Generator.from_pretrained(folder, device="cpu", **options)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_model(folder, "bert")


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("model_type", ENCODERS)
def test_an_encoder_gives_each_text_what_it_gets_alone(tmp_path, model_type, tuned):
    model, texts = save_model(tmp_path, model_type), [*TEXTS, "w1 <pad> w2 w3"]
    assert_close(load(tmp_path, use_hpu_graphs=tuned).embed(texts), plain_embeddings(model, texts))


@pytest.mark.parametrize("model_type", registry.model_types())
def test_every_family_embeds(tmp_path, model_type):
    model, texts = save_model(tmp_path, model_type), texts_of([20, 3, 27, 9])
    generator = load(tmp_path, task="embed", tokenizer=word_tokenizer(False))
    assert_close(generator.embed(texts), plain_embeddings(model, texts))


@pytest.mark.parametrize("model_type", [*ENCODERS, "qwen3", "gpt2"])
def test_a_classifier_reranks(tmp_path, model_type):
    model = save_model(tmp_path, model_type, labels=1)
    assert_close(load(tmp_path).rerank(QUERY, DOCUMENTS), plain_scores(model, QUERY, DOCUMENTS))


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_bfloat16_keeps_the_direction(tmp_path, model_type):
    expected = plain_embeddings(save_model(tmp_path, model_type), TEXTS)
    actual = torch.tensor(load(tmp_path, task="embed", dtype="bfloat16").embed(TEXTS))
    assert torch.cosine_similarity(actual, expected).min() > 0.99


def test_several_labels_classify_and_do_not_rerank(tmp_path):
    model, tokenizer = save_model(tmp_path, "llama", labels=3), word_tokenizer(False)
    generator = load(tmp_path)
    expected = [model(**tokenizer(text, return_tensors="pt")).logits[0].detach() for text in TEXTS[:4]]
    assert_close(generator.classify(TEXTS[:4]), torch.stack(expected))
    with pytest.raises(InputError, match="loaded to classify, and cannot rerank"):
        generator.rerank(QUERY, DOCUMENTS)


def test_a_long_text_is_refused_unless_truncation_is_asked_for(bert):
    folder, model = bert
    generator, [text] = load(folder), texts_of([LONGEST - 1])
    with pytest.raises(InputError, match=r"Text 2 has 65 tokens, but .* 64\. .*truncate=True"):
        generator.embed(["w1", text])
    for truncate, words in ((True, LONGEST - 2), (10, 8)):
        expected = plain_embeddings(model, [" ".join(text.split()[:words])])
        assert_close(generator.embed(text, truncate=truncate), expected)
        assert_close(generator.embed([generator.tokenizer.encode(text)], truncate=truncate), expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda generator: generator.generate("w1"), "loaded to embed, and cannot generate"),
        (lambda generator: generator.chat([{"role": "user", "content": "w1"}]), "loaded to embed"),
        (lambda generator: generator.score([("w1", "w2")]), "loaded to embed"),
        (lambda generator: generator.rerank("w1", ["w2"]), "loaded to embed, and cannot rerank"),
        (lambda generator: generator.embed([[7, 8, 9]]), "check_embedding_ctx_length"),
        (lambda generator: generator.embed([None]), "The text must be a string"),
        (lambda generator: generator.embed("\ud800"), "not valid Unicode"),
        (lambda generator: generator.embed("w1", dimensions=49), "from 1 to 48"),
        (lambda generator: generator.embed("w1", truncate=2), "from 3 to 64"),
        (lambda generator: generator.embed("w1", prompt_name="query"), "no prompt named 'query'"),
    ],
)
def test_a_wrong_call_says_what_is_possible(bert, call, words):
    with pytest.raises(InputError, match=words):
        call(load(bert[0]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task": "generate"}, "it can embed or rerank"),
        ({"task": "rerank"}, "no head for sequence classification"),
        ({"quantize": "int8"}, "quantize is only for models that generate"),
        ({"max_length": 100}, "context holds 66"),
    ],
)
def test_unfit_options_are_refused(bert, options, words):
    with pytest.raises(InputError, match=words):
        load(bert[0], **options)


def test_a_decoder_embeds_by_default_only_with_pooling_files(tmp_path):
    save_model(tmp_path, "gpt2")
    with pytest.raises(InputError, match="loaded to generate, and cannot embed"):
        load(tmp_path).embed("w1")
    add_modules(tmp_path, {"pooling_mode_lasttoken": True})
    assert torch.tensor(load(tmp_path).embed("w1")).norm() == pytest.approx(1)


def test_a_module_that_is_not_implemented_is_refused(tmp_path):
    save_model(tmp_path, "bert")
    add_modules(tmp_path, {})
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[2]["type"] = "sentence_transformers.models.LayerNorm"
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="LayerNorm, which is not implemented"):
        load(tmp_path)


def test_nan_in_one_text_fails_that_text_alone(bert):
    folder, model = bert
    generator, texts = load(folder, use_hpu_graphs=False), ["w1 w2", "w3 w0", "w4"]
    generator.model.word_embeddings.weight[generator.tokenizer.convert_tokens_to_ids("w0")] = torch.nan
    [(_, outputs)] = generator.as_finished([(None, generator.processor.embed_requests(texts))])
    assert isinstance(outputs[1].error, GenerationError)
    assert_close(outputs[0].result + outputs[2].result, plain_embeddings(model, texts[::2]))


def test_a_step_that_raises_reports_its_texts(bert):
    generator, outputs = load(bert[0]), []
    hook = generator.model.register_forward_hook(lambda *_: 1 / 0)
    generator.session.submit(*generator.processor.embed_requests("w1"), outputs.append)
    with pytest.raises(ZeroDivisionError):
        generator.session.step()
    hook.remove()
    assert_close(generator.embed("w2"), plain_embeddings(bert[1], ["w2"]))
    assert [type(output.error) for output in outputs] == [DroppedError]


def test_every_packed_step_fits_a_listed_shape():
    rng = random.Random(0)
    for _ in range(300):
        packing = Packing(rng.randint(2, 1500), rng.randint(1, 5000), rng.choice([0, 512]), is_static=True)
        longest = rng.randint(1, packing.max_length)
        lengths = [rng.randint(1, longest) for _ in range(rng.randint(1, 80))]
        shape, rows = packing.pack(lengths)
        taken = [index for row in rows for index in row]
        assert shape in set(packing.shapes()) and shape.rows * shape.width <= packing.max_tokens
        assert 0 in taken and len(set(taken)) == len(taken) and len(rows) <= shape.rows
        assert all(sum(lengths[index] for index in row) <= shape.width for row in rows)
