"""`python -m nibble.server` is `nibble serve`, as `python -m vllm...api_server` is `vllm serve`."""

import sys

from nibble.server.cli.main import COMMANDS, main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(arguments if arguments and arguments[0] in COMMANDS else ["serve", *arguments]))
