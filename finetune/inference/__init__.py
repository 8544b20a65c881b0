"""The saved model and its predictions, without Lightning."""
