"""Measurements of evograft. The product knows nothing of them."""
