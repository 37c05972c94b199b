"""Who runs when: ids and resends, capacity and fairness, the pool of waiting sandboxes, and cleanup retries."""
