"""A byte-level BPE tokenizer, which has every part that a real one has."""

import tokenizers
import transformers

_MERGES = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n"), ("z", "q"), ("q", "q")]


def make_bpe_tokenizer(folder):
    """It has 265 ids. No sample text uses its last two merges."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += ["".join(pair) for pair in _MERGES]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, _MERGES))
    core.normalizer = tokenizers.normalizers.NFC()
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    return folder
