"""`evalmatrix view`."""

import webbrowser
from typing import Annotated

from typer import Option

from evalmatrix.cli.common import STORE, StoreOption, app


@app.command()
def view(
    store: StoreOption = STORE,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. With 0, any free one.")] = 0,
    open_browser: Annotated[bool, Option("--open", help="Open the address in the default browser.")] = False,
) -> None:
    """Browse, compare and review the store's runs in a browser, runs in progress included."""
    from evalmatrix.view.server import serve

    def ready(address: str) -> None:
        print(f"{address}\nWhoever has this address can read and review the store. Ctrl-C stops.", flush=True)
        if open_browser:
            webbrowser.open(address)

    serve(store, port, ready)
