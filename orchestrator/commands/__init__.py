"""Each module or package here is one use of the product."""
