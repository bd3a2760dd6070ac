"""The policy agent: each shard's pools, and the journal that makes their decisions durable."""
