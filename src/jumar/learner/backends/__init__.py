"""Where a model's weights, gradients and optimiser state live."""
