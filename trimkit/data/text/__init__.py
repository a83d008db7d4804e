"""Text samples: reading them from tables and Python values, and tokenizing them."""
