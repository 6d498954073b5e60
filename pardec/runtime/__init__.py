"""The host's side: loading, requests, compiling, driving a batch and measuring the machine."""
