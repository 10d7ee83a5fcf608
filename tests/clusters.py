"""Python programs in the background, and a Dask cluster of them."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from distributed import Client


@contextmanager
def running(folder, *arguments, **environment):
    command = [sys.executable, "-m", *arguments]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    environment["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"  # It samples every thread's stack.
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"It never printed {text!r}"


@contextmanager
def cluster(folder, *environments, threads=1):
    """A scheduler and one worker for each environment, on loopback. Each worker has a store of its own.

    It gives the scheduler's address, and the processes of the workers and then of the scheduler.
    """
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    file = folder / "scheduler.json"
    with ExitStack() as stack:
        scheduler = ["distributed.cli.dask_scheduler", *quiet, "--port", "0", "--scheduler-file", file]
        process = stack.enter_context(running(folder, *scheduler))
        workers = []
        for index, environment in enumerate(environments):
            (home := folder / f"worker{index}").mkdir()
            worker = [
                "distributed.cli.dask_worker",
                *quiet,
                "--no-nanny",
                "--nthreads",
                str(threads),
                "--scheduler-file",
                file,
            ]
            workers.append(stack.enter_context(running(home, *worker, **environment)))
        with Client(scheduler_file=str(file), timeout=120, set_as_default=False) as client:
            if workers:
                client.wait_for_workers(len(workers), timeout=120)
            yield client.scheduler.address, [*workers, process]
