"""The callbacks that `TransferLearningModel` brings to any Trainer. Each keeps its own results."""
