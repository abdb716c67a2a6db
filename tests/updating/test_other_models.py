"""Updates of multimodal models, of models that embed or rerank, and of models without a family."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from optimum_gen import Generator, InputError, SamplingParams
from optimum_gen.diagnostics.tiny import DIMENSIONS, random_model, randomized
from support import images, pooling
from support.updating import PAGES, answers, changed, check_update, old_and_new


def reply_to_an_image(generator):
    params = SamplingParams(max_new_tokens=3, ignore_eos=True, logprobs=True, logit_bias={images.IMAGE: -100})
    request = generator.processor.single_chat(images.chat_of("See ", images.picture(1), "what?"), params, False, {})[1]
    return generator.complete([request])


@images.needs_transformers_5
@pytest.mark.parametrize("family", images.VISION_TYPES)
def test_a_vision_encoder_is_updated_and_its_features_are_forgotten(family, tmp_path):
    own = images.checkpoint(family)
    new = randomized(copy.deepcopy(own.model), seed=1)
    for each in (new, own.processor):
        each.save_pretrained(tmp_path)
    generator, fresh = (
        Generator.from_pretrained(folder, tokenizer=own.tokenizer, device="cpu", **PAGES)
        for folder in (own.folder, tmp_path)
    )
    expected = reply_to_an_image(fresh)
    before = reply_to_an_image(generator)
    generator.update_weights(load_file(tmp_path / "model.safetensors"))
    assert reply_to_an_image(generator) == expected != before
    generator.update_weights(own.model.named_parameters())
    assert reply_to_an_image(generator) == before

    part = generator.processor.vision.family.parts[0]
    with pytest.raises(InputError, match="no weight named"):
        generator.update_weights({f"model.{part}.nothing.weight": torch.ones(1)})


@images.needs_transformers_5
def test_a_text_model_takes_its_wrapper_s_names():
    old = images.checkpoint("gemma3").model
    check_update(old, changed(old), device="cpu")


@images.needs_transformers_5
def test_experts_that_were_released_transposed():
    old = images.checkpoint("qwen3_vl_moe").model
    new = changed(old)
    tensors = {name: each.mT if ".experts." in name else each for name, each in new.state_dict().items()}
    check_update(old, new, tensors, device="cpu")


@pytest.mark.parametrize("labels", [None, 1], ids=["embed", "rerank"])
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3"])
def test_a_model_that_embeds_or_reranks(model_type, labels, tmp_path):
    new, texts = changed(pooling.save_model(tmp_path, model_type, labels)), pooling.texts_of([5, 9])
    generator = Generator.from_pretrained(tmp_path, device="cpu", task="rerank" if labels else "embed")
    generator.sleep()
    with pytest.raises(InputError, match="asleep"):
        generator.rerank("w1", texts) if labels else generator.embed(texts)
    generator.update_weights(new.state_dict())
    generator.wake()
    if labels:
        pooling.assert_close(generator.rerank("w1", texts), pooling.plain_scores(new, "w1", texts))
    else:
        pooling.assert_close(generator.embed(texts), pooling.plain_embeddings(new, texts))


def test_the_head_of_a_decoder_that_embeds_is_passed_over(tmp_path):
    pooling.save_model(tmp_path, "llama")
    new, texts = old_and_new("llama", tie_word_embeddings=False)[1], pooling.texts_of([5, 9])
    generator = Generator.from_pretrained(tmp_path, device="cpu", task="embed")
    generator.update_weights(new.state_dict())
    generator.update_weights({"lm_head.weight": new.lm_head.weight})
    pooling.assert_close(generator.embed(texts), pooling.plain_embeddings(new.model, texts))


def test_an_encoder_s_joined_projections_come_together(tmp_path):
    pooling.save_model(tmp_path, "bert")
    generator = Generator.from_pretrained(tmp_path, device="cpu")
    with pytest.raises(InputError, match=r"query.weight is joined with .*key.weight, .*value.weight"):
        generator.update_weights({"encoder.layer.0.attention.self.query.weight": torch.ones(48, 48)})
    with pytest.raises(InputError, match="no weight named"):
        generator.update_weights({"encoder.layer.2.output.dense.bias": torch.ones(48)})


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_without_a_family(is_tied):
    config = AutoConfig.for_model("olmo", **DIMENSIONS, tie_word_embeddings=is_tied)
    old, new = (random_model(config, seed) for seed in (0, 1))
    generator = check_update(old, new, device="cpu")
    assert generator.engine.decoder is None
    before = answers(generator)
    with pytest.raises(InputError, match="no weight named"):
        generator.update_weights([*old.named_parameters(), ("model.nothing", torch.ones(1))])
    generator.sleep()
    generator.wake()
    assert answers(generator) == before


def test_a_model_that_rescales_its_weights_is_refused():
    model = random_model(AutoConfig.for_model("rwkv", vocab_size=131, hidden_size=16, num_hidden_layers=2))
    with pytest.raises(InputError, match="rwkv model, which has rescaled its weights"):
        Generator(model, device="cpu").update_weights(model.state_dict())
