"""A tiny chat model that has learned a few answers by heart, and is hard to serve rightly.

Its tokenizer adds a BOS, marks spaces as SentencePiece does, and spells rare characters in bytes.
Its template has a BOS too, and ends a turn with a token that is not the tokenizer's EOS.
"""

import peft
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}{# not ASCII: é #}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
BOS, EOS, END_OF_TURN = 1, 2, 3
GREETING = [{"role": "user", "content": "say hello"}]
LONG_CHAT = [
    {"role": "system", "content": "be brief"},
    *GREETING,
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": "and in tokyo"},
]
ANSWERS = ((GREETING, "good day to you"), (LONG_CHAT, "say 今日は 🙂 , or just hi"))
STORY = "once upon a time", " a cat sat"
ADAPTERS_ANSWER = "ahoy mate"


def make_tokenizer():
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", ","]
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces += [*letters, *(f"▁{letter}" for letter in letters)]
    vocabulary, merges = {p: i for i, p in enumerate(pieces)}, [("▁", c) for c in letters]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    spaces = decoders.Replace("▁", " ")
    core.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]


def make_taught_model(folder):
    """Write `base` and its adapter `lora`. The model is a Mistral, with a window of 24 tokens."""
    tokenizer = make_tokenizer()
    config = transformers.MistralConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        max_position_embeddings=128,
        sliding_window=24,
        initializer_range=0.1,
        bos_token_id=BOS,
        eos_token_id=[EOS, END_OF_TURN],
    )

    def lesson(messages, answer):  # it goes on after the turn, so a missed stop shows
        answering = tokenizer.encode(f"{answer}<|end|>too far", add_special_tokens=False)
        return chat_ids(tokenizer, messages) + answering

    torch.manual_seed(0)
    model = transformers.MistralForCausalLM(config)
    _teach(model, [*(lesson(*pair) for pair in ANSWERS), [*tokenizer.encode("".join(STORY)), EOS]])
    model.to(torch.bfloat16).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    _teach(adapted, [lesson(GREETING, ADAPTERS_ANSWER)])
    adapted.save_pretrained(folder / "lora")
    return tokenizer, adapted.eval()


def _teach(model, texts):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(60):
        for ids in (torch.tensor([text]) for text in texts):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
