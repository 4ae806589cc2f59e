"""Small offline problems with simulated models. The methods know nothing of them."""
