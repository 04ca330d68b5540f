"""Any pure run over settings and seeds: batching, devices, results, statistics and plots."""
