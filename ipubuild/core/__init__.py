"""The build engine. It knows nothing of IPUs, and never imports `ipubuild.ipu`."""
