"""Improve prompts and agents by measuring every edit."""
