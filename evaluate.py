"""The same as `gpucast evaluate`."""

import sys

from gpucast.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
