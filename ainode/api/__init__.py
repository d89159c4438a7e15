"""The Python interface, and the client of a running node."""
