"""Running calls in other processes, whatever carries the messages between them."""
