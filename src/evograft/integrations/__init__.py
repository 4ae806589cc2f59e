"""Other tools' projects and interfaces."""
