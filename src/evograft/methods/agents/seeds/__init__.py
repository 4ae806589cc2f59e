"""Files that are copied into a harness. They run in the sandbox, or apart from evograft."""
