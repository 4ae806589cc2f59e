"""Methods that improve the harness of an agent."""
