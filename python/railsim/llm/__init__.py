"""What a transformer computes, stores and sends under a parallel plan, on no particular cluster."""
