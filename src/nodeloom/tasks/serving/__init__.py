"""Serving: a model bound to a graph answers small queries, and accepts new edges."""
