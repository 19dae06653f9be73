"""A tiny chat model that has learned some text, and to end its answers."""

import tokenizers
import torch
import transformers

from llmconv.validate.golden.passages import CONVERSATIONS, PASSAGES

END_OF_TEXT, END_OF_TURN = 0, 2
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def make_chat_tokenizer(sentencepiece=False, vocab_size=320):
    """A real BPE: of bytes, or of characters with SentencePiece's mark for a space."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    if sentencepiece:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|endoftext|>", "<|start|>", "<|end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=special, show_progress=False
    )
    core.train_from_iterator(PASSAGES, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE
    )


def make_chat_model(folder, sentencepiece=False):
    tokenizer = make_chat_tokenizer(sentencepiece)
    texts = [PASSAGES[1], PASSAGES[3]]
    for messages, answer in CONVERSATIONS:
        whole = [*messages, {"role": "assistant", "content": answer}]
        texts.append(tokenizer.apply_chat_template(whole, tokenize=False) + PASSAGES[0])
    ids = torch.tensor([tokenizer.encode(text)[:112] for text in texts])
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=256,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=END_OF_TURN,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(30):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer
