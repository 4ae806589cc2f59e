"""The work that a step does: measuring an artifact, or asking for a change to it."""
