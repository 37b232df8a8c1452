"""Runs Python scripts in forks of a process that has done the imports, which take a new one up to three seconds.

`python warm.py serve SOCKET` is that process. `python warm.py run SOCKET SCRIPT ...` stands for `python SCRIPT ...`:
the script gets the caller's streams, folder and environment, and the caller gets its exit code.
"""

import marshal
import os
import socket
import sys

STREAMS = (0, 1, 2)


# The other imports are inside functions, so that the caller's side starts in milliseconds.
def run(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], STREAMS)
        server.sendall(marshal.dumps((list(arguments), os.getcwd(), dict(os.environ))))
        server.shutdown(socket.SHUT_WR)
        reply = server.recv(1)
    sys.exit(reply[0] if reply else f"{arguments[0]} ended without an exit code")


def serve(address):
    import gc
    import importlib
    import signal

    import evalmatrix

    for name in evalmatrix.__all__:  # each is imported on first use
        getattr(evalmatrix, name)
    for name in ("evalmatrix.cli", "evalmatrix.llm.provider", "matplotlib.pyplot", "pandas", "scipy.stats"):
        importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as caller:
                if os.fork() == 0:
                    try:
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        caller.sendall(bytes([run_script_of(caller)]))
                    finally:
                        os._exit(0)


def run_script_of(caller):
    import atexit
    import io
    import runpy
    import traceback

    for theirs, ours in zip(socket.recv_fds(caller, 1, len(STREAMS))[1], STREAMS, strict=True):
        os.dup2(theirs, ours)
        os.close(theirs)
    # The old objects remember whether their files could seek.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(stream, "w", closefd=False), "utf-8", write_through=True) for stream in STREAMS[1:]
    )
    sys.argv, folder, environment = marshal.loads(caller.makefile("rb").read())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[0] = os.path.dirname(sys.argv[0])
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    {"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:])
