import pytest
from projects import shell

from ipubuild.core.store.remote.objects import CHUNK_SIZE, cut


def test_cuts_depend_on_the_bytes_and_not_on_how_they_were_read(noise):
    data = noise(3 * CHUNK_SIZE) + bytes(2 * CHUNK_SIZE)
    chunks = list(cut([data]))
    assert b"".join(chunks) == data and max(map(len, chunks)) == CHUNK_SIZE
    assert list(cut(data[at : at + 99_999] for at in range(0, len(data), 99_999))) == chunks
    assert list(cut([data[:CHUNK_SIZE]])) == [data[:CHUNK_SIZE]]  # A reader looks for it as one chunk first.


@pytest.mark.parametrize("teammate_had", ["fetched", "built"])
@pytest.mark.usefixtures("_either_delivery")
def test_an_insertion_moves_only_the_chunks_around_it(shared, clone, noise, tmp_path, teammate_had):
    (tmp_path / "bulk").write_bytes(bulk := noise(8 * CHUNK_SIZE))
    rule = shell("s", f"cat in.txt {tmp_path}/bulk >out", inputs=["in.txt"], outputs=["out"], tools=[])
    author, teammate, moved = clone(), clone(), []
    for project in author, teammate:
        project.write({"rules/t.toml": rule})
        project.build(remote=project is author or teammate_had == "fetched")
    for project in author, teammate:
        project.write({"in.txt": "0123456789a"})
        with project.open() as context:
            context.engine.deliver(context.project.target("t"))
        moved.append(context.finish())
    assert 0 < moved[0]["uploaded_bytes"] < 1.1 * CHUNK_SIZE
    assert 0 < moved[1]["downloaded_bytes"] < 1.1 * CHUNK_SIZE
    assert (teammate.root / "build/t/out").read_bytes() == b"0123456789a" + bulk
