"""The entry point of a rank's process. The launcher starts it; it is not for running by hand."""

from nibble.engine.worker.main import main

main()
