"""A policy and all that running one needs: its encoder, sampler, prices, reasons and folder."""
