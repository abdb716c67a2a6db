"""The plain path, for the tests that cover it or take it as their reference. The product defaults to the fast path."""

import optimum_gen

PLAIN = {"use_hpu_graphs": False}


class Generator(optimum_gen.Generator):
    """A `Generator` that runs eagerly unless the test asks for graphs."""

    def __init__(self, model, tokenizer=None, **options):
        super().__init__(model, tokenizer, **PLAIN | options)

    @classmethod
    def from_pretrained(cls, model_name_or_path, **options):
        """In float32 whatever the checkpoint holds, as in optimum-habana's scripts, unless the test gives a dtype."""
        return super().from_pretrained(model_name_or_path, **{"habana_defaults": True} | PLAIN | options)
