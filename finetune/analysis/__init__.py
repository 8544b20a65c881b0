"""What can be learnt of a data set or a model without training."""
