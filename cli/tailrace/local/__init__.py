"""Runs a broker and the services as child processes on this machine."""
