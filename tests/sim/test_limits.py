"""The simulator's switches, its time limit, and what it does with too little address space."""

import functools
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import wasmtime
from attrs import evolve
from compiling import compiled
from damage import save

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.models.inputs import seeds
from ipubuild.ipu.sim import settings
from ipubuild.ipu.sim.device import Device
from ipubuild.ipu.sim.simulate import Simulator

GRAPH = mlp.graph(tokens=32, width=64, hidden=128, layers=2)
FOR_EVER = "(loop $again (br $again))"
# It sets the limit once its libraries are loaded, since their size varies from one machine to another.
LIMITED = """import resource, sys
import ipubuild.cli, ipubuild.ipu.tasks.run
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[1]) << 20), -1))
sys.exit(ipubuild.cli.main(sys.argv[2:]))"""


@functools.cache
def sound():
    return compiled(GRAPH)


def with_kernels(body, start=""):
    """The package, with `body` for every kernel."""
    package = sound().package
    exports = " ".join(f'(export "kernel_{name}")' for name in package.kernels)
    functions = f"(func {exports} (param i32) {body}) (func $start {start}) (start $start)"
    return evolve(
        package, code=bytes(wasmtime.wat2wasm(f'(module (import "env" "memory" (memory 1)) {functions})'))
    )


@pytest.mark.parametrize(
    "name, text",
    [("CPU", "avx"), *(("THREADS", text) for text in ("0", "two", "1.5", "9999"))]
    + [("TIMEOUT", text) for text in ("0", "-1", "nan", "1 minute")],
)
def test_a_bad_setting_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"IPUBUILD_SIM_{name}", text)
    with pytest.raises(BuildError, match=f"IPUBUILD_SIM_{name} is '{text}'; it takes"):
        sound().run()


def test_instructions_that_the_processor_lacks_are_refused(monkeypatch):
    monkeypatch.setattr(settings, "__cpu_features__", {"AVX2": True, "FMA3": False})
    monkeypatch.setenv("IPUBUILD_SIM_CPU", "avx2")
    with pytest.raises(BuildError, match="avx2, which this processor does not have"):
        sound().run()


@pytest.mark.parametrize(
    "body, start, subject",
    [(FOR_EVER, "", r"the kernel \w+ of block"), ("", FOR_EVER, "the start of its code")],
)
def test_code_that_never_ends_is_stopped(monkeypatch, body, start, subject):
    monkeypatch.setenv("IPUBUILD_SIM_TIMEOUT", "0.3")
    with pytest.raises(BuildError, match=f"{subject}.* did not end within 0.3 s. IPUBUILD_SIM_TIMEOUT"):
        Device(with_kernels(body, start)).run(seeds.inputs(GRAPH, 0))


def test_a_kernel_that_traps_is_named():
    with pytest.raises(BuildError, match=r"(?s)Refused: the kernel \w+ of \S+ stopped: .*unreachable"):
        Device(with_kernels("unreachable")).run(seeds.inputs(GRAPH, 0))


def test_ctrl_c_stops_a_running_kernel():
    device = Device(with_kernels(FOR_EVER))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            device.run(seeds.inputs(GRAPH, 0))
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_AS)[1] != -1, reason="there is a limit already")
@pytest.mark.parametrize("mib, fits", [(150, False), (600, True)])
def test_under_a_limit_on_address_space_it_runs_or_says_why_not(tmp_path, mib, fits):
    np.save(tmp_path / "x.npy", seeds.inputs(GRAPH, 0)["x"])
    arguments = [str(mib), "run", save(sound().package, tmp_path / "t.ipupkg"), "x.npy", "-o", "out.npy"]
    environment = os.environ | {"IPUBUILD_SIM_THREADS": "16"}
    done = subprocess.run(
        [sys.executable, "-c", LIMITED, *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    if fits:
        assert np.array_equal(np.load(tmp_path / "out.npy"), sound().run()["block.0"]), done.stderr
    else:
        assert done.returncode == 2 and "of address space for this package, and `ulimit -v`" in done.stderr


def test_a_process_that_is_forked_during_a_run_can_run_too(monkeypatch):
    simulator, inputs = Simulator(sound().package), seeds.inputs(GRAPH, 0)
    parent, run, statuses = os.getpid(), Device.run, []

    def forking(device, arrays):
        if os.getpid() == parent:
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                try:
                    os._exit(not list(simulator.run([inputs])))
                finally:
                    os._exit(1)
            statuses.append(os.waitpid(child, 0)[1])
        return run(device, arrays)

    monkeypatch.setattr(Device, "run", forking)
    list(simulator.run([inputs]))
    assert statuses == [0]
