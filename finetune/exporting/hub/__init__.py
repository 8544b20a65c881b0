"""Exports a model as a folder in the layout of the Hugging Face Hub, which transformers or timm loads on its own."""
