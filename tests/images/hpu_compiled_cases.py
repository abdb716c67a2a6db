"""Images in Gaudi's eager mode, with compiled layers. Runs on the stand-in, in a child process."""

from support.images import check_chats, generator_of, mixed_chats


def case_compiled_layers_read_images():
    generator = generator_of("qwen3_vl", torch_compile=True, page_size=16, prefill_chunk=32)
    check_chats(generator, "qwen3_vl", mixed_chats()[:1], new_tokens=2)
