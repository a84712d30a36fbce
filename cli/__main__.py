"""Runs the command for `python -m tracerec.cli`."""

from .main import main

main()
