"""Data parallelism: several replicas of the server, as Ray actors, behind one gateway.

client ──HTTP──> gateway.py ──> proxy.py ──HTTP──> replica.py, a whole server in a Ray actor
                                   │                   ^
                     router.py <── replica_set.py <── supervisor.py, which starts, polls and replaces them
"""
