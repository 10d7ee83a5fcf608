"""What a checkpoint's configuration describes, and the builders of those graphs."""
