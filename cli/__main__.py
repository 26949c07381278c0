"""`python -m relufy.cli`, for launchers that need a module."""

from relufy.cli.main import main

main()
