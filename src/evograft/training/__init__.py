"""Trains a LoRA adapter of a local model. Torch is loaded only when an update is made."""
