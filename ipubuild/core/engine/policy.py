"""What the loop may do to settle a stage."""

from typing import Literal, NamedTuple

from ipubuild.core.declare.stage import Node, Stage

# What it may ask of the remote. A family's members are made from a blob.
Fetch = Literal["nothing", "records", "blobs"]


class Policy(NamedTuple):
    fetch: Fetch = "blobs"
    run: bool = True
    judge: bool = True  # Whether it may run verdicts too, which may need a device.
    save: bool = True  # Whether a hit is leased, and kept in the store.
    keep_going: bool = False  # Whether stages go on starting after a failure.

    def runs(self, node: Node) -> bool:
        return self.run and (self.judge or not (isinstance(node, Stage) and node.is_verdict))


BUILD = Policy()
TRIALS = Policy(keep_going=True)
REPORT = Policy(judge=False)
PULL = Policy(run=False, keep_going=True)
UP_TO_DATE = PULL._replace(fetch="nothing")
