"""Trains a LoRA adapter of an open model. Torch is loaded only when an update is made."""
