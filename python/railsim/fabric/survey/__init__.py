"""An operator's own fabric: what a file lists of it, what looks miswired, and its cluster."""
