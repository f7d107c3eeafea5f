"""Readers of users' own data: a file for each format. `formats.py` says how to add one."""
