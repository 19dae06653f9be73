"""A real transformers model that holds one layer's weights at a time."""
