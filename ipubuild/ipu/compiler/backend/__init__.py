"""The back end: SRAM addresses and timed exchange tables."""
