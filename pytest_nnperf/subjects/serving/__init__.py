"""Subjects under load: a call or a graph that several clients send requests of mixed sizes to."""
