"""What transformers calls each family's class and outer modules."""

from dataclasses import dataclass

from llmconv.files.documents import Json


@dataclass(frozen=True)
class Family:
    architecture: str  # the name of its causal model's class; empty for an unknown family
    prefix: str = "model"  # the base model's attribute; many Hub checkpoints leave this prefix out
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    tied: bool = False  # whether the head is the embedding, when the config does not say
    has_experts: bool = False

    @property
    def is_known(self) -> bool:
        return bool(self.architecture)


# By model_type. A file of the same name in convert/families/ describes the family's checkpoint.
FAMILIES = {
    "bloom": Family("BloomForCausalLM", "transformer", "word_embeddings", tied=True),
    "cohere": Family("CohereForCausalLM", tied=True),
    "falcon": Family("FalconForCausalLM", "transformer", "word_embeddings", tied=True),
    "gemma": Family("GemmaForCausalLM", tied=True),
    "gemma2": Family("Gemma2ForCausalLM", tied=True),
    "gemma3_text": Family("Gemma3ForCausalLM", tied=True),
    "gpt2": Family("GPT2LMHeadModel", "transformer", "wte", tied=True),
    "gpt_bigcode": Family("GPTBigCodeForCausalLM", "transformer", "wte", tied=True),
    "gpt_neo": Family("GPTNeoForCausalLM", "transformer", "wte", tied=True),
    "gpt_neox": Family("GPTNeoXForCausalLM", "gpt_neox", "embed_in", head="embed_out"),
    "gptj": Family("GPTJForCausalLM", "transformer", "wte"),
    "granite": Family("GraniteForCausalLM"),
    "granitemoe": Family("GraniteMoeForCausalLM", has_experts=True),
    "llama": Family("LlamaForCausalLM"),
    "ministral": Family("MinistralForCausalLM"),
    "mistral": Family("MistralForCausalLM"),
    "mixtral": Family("MixtralForCausalLM", has_experts=True),
    "mpt": Family("MptForCausalLM", "transformer", "wte", tied=True),
    "opt": Family("OPTForCausalLM", embedding="decoder.embed_tokens", tied=True),
    "phi": Family("PhiForCausalLM"),
    "phi3": Family("Phi3ForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM"),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", has_experts=True),
    "qwen3": Family("Qwen3ForCausalLM"),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", has_experts=True),
    "starcoder2": Family("Starcoder2ForCausalLM", tied=True),
}
_UNKNOWN = Family("", tied=True)


def family_of(config: Json) -> Family:
    """Return the model's family. An unknown one has transformers' defaults."""
    return FAMILIES.get(config["model_type"], _UNKNOWN)


def model_type_of(architectures: object) -> str | None:
    """Return the model_type for a config that states only its architectures."""
    named = (name for name, family in FAMILIES.items() if architectures == [family.architecture])
    return next(named, None)
