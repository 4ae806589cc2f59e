"""Methods that train an adapter."""
