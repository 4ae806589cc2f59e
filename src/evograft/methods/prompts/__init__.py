"""The published methods for prompts, playbooks and memories."""
