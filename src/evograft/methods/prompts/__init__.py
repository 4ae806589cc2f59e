"""Published methods that improve prompts, playbooks and memories."""
