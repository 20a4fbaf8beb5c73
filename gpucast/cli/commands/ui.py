import os
from importlib.util import find_spec
from typing import Annotated

import typer

from gpucast.errors import GpucastError, check_count


def command(port: Annotated[int, typer.Option(help="The port on this machine.")] = 7860) -> None:
    """Serve a calculator page on this machine, until Ctrl-C."""
    check_count("--port", port, 65_535)
    if not find_spec("gradio"):
        raise GpucastError("The page needs Gradio. In gpucast's folder, run: pip install '.[ui]'")
    # A pasted config can name another model on the hub, and Gradio reports its use unless told not to.
    os.environ.update(HF_HUB_OFFLINE="1", GRADIO_ANALYTICS_ENABLED="False")
    from gpucast.ui.app import LOOPBACK, serve

    page = serve(port)
    print(f"Open http://{LOOPBACK}:{port} in a browser. Ctrl-C stops it.", flush=True)
    page.block_thread()
