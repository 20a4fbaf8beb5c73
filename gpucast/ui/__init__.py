"""The calculator: a page on this machine that asks `sweep`, `layouts` and `generation`."""
