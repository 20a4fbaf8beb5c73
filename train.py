"""The same as `gpucast train`."""

import sys

from gpucast.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
