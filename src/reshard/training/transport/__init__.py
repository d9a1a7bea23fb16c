"""Moving bytes and messages between ranks, and between the host and a device."""
