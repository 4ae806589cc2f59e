"""Meters the model requests of code that knows nothing of evograft.

A command in the sandbox is given a loopback address (`server`), and an SDK in this process has its
requests intercepted (`interception`). Either way they are sent on by `forwarding`, as the requests
of a `Model`, so the run caps, retries, records and replays them.
"""
