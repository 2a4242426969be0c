"""Google Cloud: Compute Engine VMs."""
