"""Updates of a LoRA adapter on a local model. Torch is loaded when one is first made."""
