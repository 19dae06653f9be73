"""The reference: transformers and PEFT themselves, holding one layer's weights at a time."""
