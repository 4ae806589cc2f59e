"""The agent that uses tools."""
