"""Replicas on Ray Serve, behind one endpoint."""
