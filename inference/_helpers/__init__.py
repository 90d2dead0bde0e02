"""Checks, memory limits and safe writes, which import nothing else of sbmtl."""
