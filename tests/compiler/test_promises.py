"""The compiler's stages run untraced. Traced, they must show nothing that their keys lack."""

import re

import onnx
from checkpoints import save_siglip
from onnx_models import encoder

from ipubuild.core.key import facts
from ipubuild.init import init
from ipubuild.ipu import pipeline

HARMLESS = [
    r"loader .*|outside (/usr|/selinux|/etc/ssl/openssl.cnf|(/usr|\{python\})?/lib.*)",  # Libraries.
    r"outside \{environment\}/.*/site-packages/lib/.*",  # Zig looks for libraries that it will not use.
    r"library zstandard",  # It is how the store keeps a blob.
    r"place inputs|project tiny/(.*\.safetensors|(pre)?processor_config\.json)",  # Optional inputs.
    r"variable (IPUBUILD_SIM_.*|KMP_DUPLICATE_LIB_OK|PILLOW_.*)",  # Threads, time and memory.
    r"variable (LD_LIBRARY_PATH|PROTOCOL_BUFFERS_.*|.*_PROTOBUF_VERSION_CHECK)",  # Which copy of one code.
]
# ONNX Runtime picks its code for the machine, as BLAS does unseen. It changes only a figure's last digits.
OF_THE_REFERENCE = {
    "processor",
    "outside /etc",
    "outside /etc/os-release",
    "variable ORT_LOAD_CONFIG_FROM_MODEL",
}
DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf"}


def test_a_trace_finds_no_fact_that_their_keys_lack(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "ALWAYS_TRACED", True)
    list(init(folder.root))
    save_siglip(folder.root / "tiny")
    onnx.save(encoder(), folder.root / "m.onnx", save_as_external_data=True, location="m.data")
    small = 'precision = "fp16"\ntiles = 8\n'
    folder.write({"rules/tiny.toml": f'model = "tiny"\n{small}', "rules/m.toml": f'onnx = "m.onnx"\n{small}'})
    lacking = set()
    with folder.open() as context:
        context.engine.settle([context.project.target(name).nodes() for name in ("mlp", "tiny", "m")])
        results = context.engine.results()
        for stage, done in results.items():
            job = context.engine._steps.job(stage)
            assert done.record.may_be_shared or not stage.shared, done.record.manifest.get("doubt")
            for fact in facts.read_set(done.record.manifest, job):
                kind, _, name = fact.partition(" ")
                top = name.partition(".")[0]
                is_keyed = (
                    kind in ("import", "distribution")
                    and f"library {DISTRIBUTIONS.get(top, top)}" in job.manifest
                )
                is_keyed |= stage.name == "m/reference" and fact in OF_THE_REFERENCE
                lacking |= (
                    set() if is_keyed or re.fullmatch("|".join(HARMLESS), fact) else {(stage.function, fact)}
                )
    assert len({stage.function for stage in results}) > 15
    assert not lacking
