"""Which operation and module each cycle, product and byte is billed to."""

import numpy as np
import pytest
from attrs import evolve
from compiling import compiled, packaged, planned
from onnx_models import encoder, imported, model

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip import cycles
from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.centring import centred
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.operations import described
from ipubuild.ipu.models.onnx.modules import merged
from ipubuild.ipu.package import changes, costs, profile, profile_text
from ipubuild.ipu.package.billing import Cost, apportioned
from ipubuild.ipu.package.form import check_operations
from ipubuild.ipu.package.host import Host
from ipubuild.ipu.package.operations import Operation
from ipubuild.ipu.package.program import Block, Calls, Package, Phase, Program, Transfers
from ipubuild.ipu.package.summary import summary


def weight(builder, name, *shape):
    return builder.parameter(name, shape, Tensor(name, shape))


def layers():
    """Three iterations of a product of [24, 200] and [200, 200], and a bias."""
    builder = GraphBuilder()

    def layer(x):
        product = builder.gemm("block.dense", x, weight(builder, "w{i}", 200, 200))
        return [builder.add("block.bias", product, weight(builder, "b{i}", 200))]

    x = builder.gelu("stem.gelu", builder.input("x", (24, 200)))
    return builder.finish(y=builder.relu("head", builder.repeat("block", 3, [x], layer)[0]))


def rows(package):
    return {row["name"]: row for row in summary(package)["operations"]}


def of_phase(*tables):
    """Each table is a site, and the sender, receiver and words of each of its sends."""
    transfers = []
    for site, *sends in tables:
        sender, receiver, words = np.array(sends, np.int32).T
        zero, audience = np.zeros_like(words), np.arange(len(words))
        columns = receiver[:, None], sender, audience, zero, zero, zero, words, zero.astype(bool)
        transfers.append(Transfers(0, 0, 0, *columns, site))
    phase = Phase("first:x", tuple(transfers))
    package = Package(Program(8, 0, 0, 0, (Block("", 1, (phase,)),), (), (), Host()), b"", {}, {})
    return costs.phase_cycles(phase), {each.name: each.cost.exchange for each in profile.entries(package)}


def test_operations_share_a_phase_by_their_busiest_lanes():
    spread = "first:x", (0, 1, 102), (2, 3, 102), (4, 5, 102)
    total, billed = of_phase(spread, ("second:x", (6, 7, 153)), ("second:y", (5, 7, 153)))
    assert billed == {"first": round(total / 4), "second": total - round(total / 4)}


def test_tables_that_name_no_site_are_billed_to_their_phase():
    total, billed = of_phase(("", (0, 1, 100)), ("", (2, 3, 300)))
    assert billed == {"first": total}


def test_every_table_names_its_copy():
    built = compiled(layers())
    phases = [step for step in built.package.program.steps if isinstance(step, Phase)]
    copies = [copy.site for step in built.low.steps for copy in getattr(step, "copies", ())]
    assert [each.site for phase in phases for each in phase.transfers] == copies


def test_a_product_pays_for_its_sum_even_in_its_readers_kernel():
    package = compiled(
        layers(), recipe={"plans": {"block.dense": {"grid": [1, 2, 4], "fused": True}}}
    ).package
    steps = {step.site: (step, total) for _, step, total in costs.timeline(package.program)}
    (fused, whole), (_, gemm) = steps["block.bias:add"], steps["block.dense:product"]
    assert isinstance(fused, Calls) and "block.dense:sum" not in steps
    summing = 3 * max(cycles.partial_sum(r * -(-c // 16) * 16, 4) for r, c in fused.arguments[:, :2].tolist())
    billed = rows(package)
    assert (billed["block.dense"]["compute"], billed["block.bias"]["compute"]) == (
        gemm + summing,
        whole - summing,
    )
    assert {each.name: each.sums for each in package.operations if each.sums} == {
        "block.dense": ("block.bias:add", "block.bias:x")
    }
    unclaimed = rows(evolve(package, operations=()))
    assert billed["block.bias"]["exchange"] < unclaimed["block.bias"]["exchange"] / 2


@pytest.mark.parametrize(("precision", "rate"), [("fp16", 64), ("fp8", 128)])
def test_use_of_the_peak_counts_no_padding(precision, rate):
    billed = rows(compiled(layers(), 8, precision).package)
    dense, macs = billed["block.dense"], 3 * 24 * 200 * 200
    assert dense["macs"] == macs
    assert dense["peak_use"] == pytest.approx(macs / (8 * rate * dense["cycles"]))
    assert billed["block.bias"]["peak_use"] is None


def test_each_operator_counts_the_products_that_it_is_defined_by():
    builder = GraphBuilder()
    image, q, k = (
        builder.input(*each) for each in [("image", (2, 8, 6, 6)), ("q", (2, 5, 32)), ("k", (2, 7, 16))]
    )
    graph = builder.finish(
        builder.conv("depthwise", image, weight(builder, "w", 8, 1, 3, 3), groups=8),
        builder.attention("attention", q, k, k, heads=4, kv_heads=2),
        builder.matmul("matmul", k, weight(builder, "m", 16, 3)),
    )
    assert {each.name: each.macs for each in described(graph, planned(graph).mid)} == {
        "depthwise": 2 * 8 * 4 * 4 * 9,
        "attention": 2 * (2 * 4 * 5 * 7 * 8),
        "matmul": 2 * 7 * 16 * 3,
    }


def test_what_centring_adds_is_billed_to_the_models_operation():
    builder = GraphBuilder()
    x = builder.gelu("gelu", builder.input("x", (24, 64)))
    product = builder.gemm("dense", x, weight(builder, "w", 64, 64))
    graph = centred(builder.finish(builder.add("bias", product, weight(builder, "b", 64))), ["gelu"])
    mid = planned(graph, 8, "fp8", {"plans": {"gelu~uncentred": {"fused": False}}}).mid
    assert any(step.site.startswith("gelu~") for step in mid.steps)
    package = packaged(mid)[1]
    assert rows(evolve(package, operations=described(graph, mid))).keys() == {"gelu", "dense", "bias"}


def test_the_host_link_is_billed_to_the_first_reader_and_the_last_writer():
    facts = summary(compiled(layers()).package)
    assert {row["name"]: row["host_bytes"] for row in facts["operations"] if row["host_bytes"]} == {
        "stem.gelu": 2 * 24 * 200,
        "head": 2 * 24 * 200,
    }
    assert facts["host_link_bytes"] == {"input": 9600, "output": 9600, "weights": facts["weight_bytes"]}


def test_rows_are_sorted_and_add_up():
    package = compiled(layers()).package
    facts = summary(package)
    counts = [row["cycles"] for row in facts["operations"]]
    assert counts == sorted(counts, reverse=True)
    for listed in facts["operations"], [row for row in facts["modules"] if row["depth"] == 0]:
        assert sum(row["cycles"] for row in listed) == costs.modelled_cycles(package.program)
        assert sum(round(10 * row["percent"]) for row in listed) == 1000
    assert rows(package)["block.dense"]["module"] == "block.{0..2}/dense"


def test_the_largest_remainders_are_rounded_up():
    assert apportioned(10, [1, 4, 2]) == [1, 6, 3]
    assert apportioned(3, [0, 0]) == [2, 1]


def entries(**counts):
    paths = {name: tuple(name.split("_")) for name in counts}
    return [profile.Entry(name, name, "gemm", paths[name], 1, Cost(count)) for name, count in counts.items()]


def test_modules_make_a_tree_whose_small_parts_are_folded():
    found = entries(
        head=90, m_body=100, m_body_up=300, m_body_down=500, m_body_a=4, m_body_b_c=3, m_body_b_d=3
    )
    assert [(row["depth"], row["label"], row["percent"]) for row in profile.by_module(found, 0.02)] == [
        (0, "m/body", 91.0),
        (1, "down", 50.0),
        (1, "up", 30.0),
        (1, "(gemm)", 10.0),
        (1, "(2 more)", 1.0),
        (0, "head", 9.0),
    ]
    assert [row["module"] for row in profile.by_module(found) if row["depth"] == 2] == [
        "m/body/b/c",
        "m/body/b/d",
    ]


def test_a_long_table_is_cut_unless_all_is_asked_for():
    found = entries(**{f"op{number}": number for number in range(1, 101)})
    lines = profile_text.lines(found, "operation", False)
    assert lines[1].split() == ["100", "2.0%", "100", "0", "-", "-", "1", "gemm", "op100"]
    assert lines[26].split() == ["2,850", "56.4%", "2,850", "0", "-", "-", "(75", "more)"]
    assert lines[-1] == "--all shows every row"
    assert len(profile_text.lines(found, "operation", True)) == 102


def test_a_long_tree_is_folded_from_its_leaves():
    found = entries(**{f"stage{stage}_op{number}": 1 + stage for stage in range(2) for number in range(50)})
    lines = profile_text.lines(found, "module", False)
    assert [line.split()[-1] for line in lines[:4]] == ["module", "stage1", "stage0", "total"]
    assert len(profile_text.lines(found, "module", True)) == 104


def _script(node, path):
    node.name = f"/{'/'.join(path)}/{node.output[0]}"


def _scopes(node, path):
    node.metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value=repr(["", path[0], ".".join(path), "own"])
    )


def _namespace(node, path):
    node.metadata_props.add(key="namespace", value=f": Model/{'.'.join(path)}: torch.nn.Linear/own: aten.own")


def _keras(node, path):
    node.name = f"{'/'.join(path)}/{node.output[0]};other/{node.op_type}"


def exported(mark):
    made = encoder()
    for node in made.graph.node:
        value, _, layer = node.output[0].partition("_")
        projection = {"qp": ["query"], "kp": ["key"], "vp": ["value"]}.get(value, [])
        if layer and value != "x":
            mark(node, ["encoder", f"layer.{layer}", "self", *projection])
    return imported(made)


def products(graph):
    return [each for each in described(graph, planned(graph).mid) if each.macs]


@pytest.mark.parametrize("mark", [_script, _scopes, _namespace, _keras])
def test_joined_projections_belong_to_their_own_modules_in_every_layer(mark):
    qkv, attention, *_ = products(exported(mark))
    assert (qkv.operator, "/".join(qkv.module)) == ("matmul", "encoder/layer.{0..2}/self/{query,key,value}")
    assert (attention.operator, "/".join(attention.module)) == ("attention", "encoder/layer.{0..2}/self")


def test_without_modules_joined_projections_are_known_by_their_nodes():
    qkv, attention, *_ = products(imported(encoder()))
    assert (qkv.name, qkv.module) == ("o_0_2", ("layers.{0..2}", "{qp,kp,vp}_0"))
    assert attention.module == ()


def test_a_norm_stays_in_its_module_when_it_takes_in_a_later_bias():
    made = model("(float[4,32] x) => (float y)", "n = LayerNormalization(x, g:32)  y = Add(n, b:32)")
    made.graph.node[0].name, made.graph.node[1].name = "/norm/LayerNormalization", "/position/Add"
    assert imported(made).modules == {"position.Add": ("norm",)}


def test_a_label_shows_the_module_only_if_the_name_does_not():
    package = compiled(layers()).package
    paths = {"block.dense": ("block", "{a,b}"), "block.bias": ("block",)}
    operations = tuple(evolve(each, module=paths.get(each.name, ())) for each in package.operations)
    billed = rows(moved := evolve(package, operations=operations))
    assert [billed[name]["label"] for name in paths] == ["block/{a,b} (block.dense)", "block.bias"]
    found = changes.of_packages(package, moved)["layout"]
    assert [each.name for each in found] == ["module of block.dense", "module of block.bias"]


@pytest.mark.parametrize(
    ("names", "braced"),
    [(["h.9", "h.10", "h.11"], "h.{9..11}"), (["h.0", "h.2"], "h.{0,2}"), (["b1_x", "b2_x"], "b{1..2}_x")],
)
def test_paths_are_merged_with_braces(names, braced):
    assert merged(("m", name) for name in names) == ("m", braced)


@pytest.mark.parametrize("fault", [{"macs": -1}, {"macs": 10**400}, {"module": ("\ud800",)}])
def test_a_malformed_operation_is_refused(fault):
    with pytest.raises(BuildError):
        check_operations([Operation("a", "gemm", **fault)])
