"""The low level: a table row for each shard, call, local copy and transfer."""
