"""The node: the catalogue, admission, caches, routing and the supervision of pools. It imports no torch."""
