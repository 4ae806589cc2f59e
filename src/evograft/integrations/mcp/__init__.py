"""An MCP server that drives the command line, so that a run is assembled in one way only."""
