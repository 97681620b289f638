"""One device's driver, its queues, and the work that they keep alive."""
