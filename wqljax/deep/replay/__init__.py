"""Replay buffers, on the device and on the host."""
