"""What flowtape asks of the operating system: processes, time, the network and event loops."""
