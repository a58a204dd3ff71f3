"""Stock transformers models, with speed added from outside."""
