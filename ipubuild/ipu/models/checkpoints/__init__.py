"""Where weights come from: the hub, a folder of safetensors files, or a seed."""
