"""What an agent's model is shown of a long episode."""
