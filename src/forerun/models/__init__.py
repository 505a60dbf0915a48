"""Running transformers' modules on a host: the attention hook, fusion, packing, recurrence."""
