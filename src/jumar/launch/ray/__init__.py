"""Ranks and engines on a Ray cluster. Ray reserves the devices and reaches the nodes; the processes are the usual."""
