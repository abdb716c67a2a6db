"""Small tokenizers of each kind that real models use, and a decoding that relies on none of them."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

KINDS = ("byte_level", "llama_legacy", "llama_metaspace", "gemma")
SPECIALS = ["<unk>", "<s>", "</s>", "<user>"]
WORDS = (" the", " sky", " is", " blue", "blue", " cat", " cats", "ab", "  ")
SAMPLES = (*WORDS, " ", "a", "b", ".", "\n", "é", "日", "🙂", "\ufffd")
SPACE = "▁"

_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LEVEL = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + at) for at, byte in enumerate(_HIDDEN)}


def make_tokenizer(kind, words=WORDS, **special):
    """All but `byte_level` have byte fallback and add BOS. The two Llamas also put a dummy space before a text."""
    if kind == "byte_level":
        backend = _bpe(
            map(BYTE_LEVEL.get, range(256)), ["".join(BYTE_LEVEL[byte] for byte in word.encode()) for word in words]
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *string.ascii_letters, *".:[]"]
        backend = _bpe(alphabet, [word.replace(" ", SPACE) for word in words], byte_fallback=True)
        if kind == "llama_metaspace":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            dummy = [normalizers.Prepend(SPACE)] if kind == "llama_legacy" else []
            backend.normalizer = normalizers.Sequence([*dummy, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(SPECIALS)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names | special)


def _bpe(alphabet, words, **options):
    merges = list(dict.fromkeys((word[:at], word[at]) for word in words for at in range(1, len(word))))
    pieces = dict.fromkeys([*SPECIALS, *alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, **options))


def byte_token(byte):
    return len(SPECIALS) + byte


def random_tokens(rng, tokenizer, count):
    """Words, characters in bytes, stray bytes and special tokens, but no EOS."""
    tokens = []
    while len(tokens) < count:
        draw, text = rng.random(), rng.choice(SAMPLES)
        if draw < 0.5:
            tokens += tokenizer.encode(text, add_special_tokens=False)
        elif draw < 0.8:
            tokens += [byte_token(byte) for byte in text.encode()[: rng.choice([1, 2, None, None])]]
        elif draw < 0.9:
            tokens.append(byte_token(rng.randrange(256)))
        else:
            tokens += [rng.choice([1, 3])] * rng.choice([1, 1, 9])
    return tokens[:count]


def true_text(tokenizer, tokens):
    """The tokens' bytes read as UTF-8, without special tokens and without the dummy space."""
    tokens = [token for token in tokens if len(SPECIALS) <= token < len(tokenizer)]
    pieces = tokenizer.convert_ids_to_tokens(tokens)
    if tokenizer.convert_ids_to_tokens(byte_token(0)) != "<0x00>":
        byte_of = {character: byte for byte, character in BYTE_LEVEL.items()}
        return bytes(byte_of[character] for character in "".join(pieces)).decode(errors="replace")
    data = [bytes.fromhex(piece[3:5]) if "<0x" in piece else piece.replace(SPACE, " ").encode() for piece in pieces]
    text = b"".join(data).decode(errors="replace")
    return text.removeprefix(" ") if tokenizer.tokenize("a")[0] == SPACE else text
