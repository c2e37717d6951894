"""The Triton models that clients call. They admit each request and pass it to the ensemble."""
