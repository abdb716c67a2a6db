"""A real GPT-2 whose weights make it emit chosen tokens, so that stopping is tested through the whole engine."""

from transformers import GenerationConfig

from optimum_gen.diagnostics.tiny import tiny_model

POSITIONS = 64


def scripted_model(scripts, vocab_size, eos_token_id=2, filler=7, **config):
    """`scripts` maps a prompt length to the tokens that follow such a prompt. Every other position gives `filler`."""
    sizes = {"vocab_size": vocab_size, "hidden_size": POSITIONS, "max_position_embeddings": POSITIONS}
    model = tiny_model("gpt2", **sizes, num_hidden_layers=1, tie_word_embeddings=False, **config)
    for parameter in model.parameters():
        parameter.zero_()
    model.transformer.wpe.weight.fill_diagonal_(1)
    model.transformer.ln_f.weight.fill_(1)
    emitted = [filler] * POSITIONS
    for length, tokens in scripts.items():
        emitted[length - 1 : length - 1 + len(tokens)] = tokens
    model.lm_head.weight[emitted, range(POSITIONS)] = 1
    model.generation_config = GenerationConfig(eos_token_id=eos_token_id, pad_token_id=config.get("pad_token_id"))
    return model
