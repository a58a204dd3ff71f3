"""Updates models from batches, and saves them."""
